"""`Chatbot`, and all that it does around the engine: checking input, looking up facts, and ranking candidates."""
