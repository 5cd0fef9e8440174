"""A model over HTTP: OpenAI's API for text, and openpi's WebSocket protocol for policies."""
