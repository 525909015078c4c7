"""The evaluations: static, self-chat, decoding strategies and tuning."""
