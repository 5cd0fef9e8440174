"""What a policy sees and says: robots, their features, and their actions as tokens. None of it needs PyTorch."""
