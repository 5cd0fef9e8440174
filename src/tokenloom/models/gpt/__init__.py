"""The native GPT family: the Llama, Qwen2 and Qwen3 architecture."""
