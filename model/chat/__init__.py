"""All that stands between a conversation and its reply, besides decoding."""
