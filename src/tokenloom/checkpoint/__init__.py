"""Checkpoints: their format, writing and reading, the rules that pick one, and retention."""
