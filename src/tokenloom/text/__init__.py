"""Tokenizers and chat templates. None of it needs PyTorch."""
