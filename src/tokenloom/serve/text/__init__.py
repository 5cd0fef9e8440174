"""The OpenAI-compatible API of a text model."""
