"""What a policy observes and commands: embodiments, normalization and the processor. None of it needs PyTorch."""
