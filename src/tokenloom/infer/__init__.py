"""Loading a model for use, and generating with it."""
