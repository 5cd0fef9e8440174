"""Any causal language model that transformers builds without remote code."""
