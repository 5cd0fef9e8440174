"""tokenloom."""
