"""The data order: which examples each step and each micro-batch holds."""
