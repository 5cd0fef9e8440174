"""The `tokenloom` command."""
