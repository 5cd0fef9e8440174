"""Text generation: sampling, the KV cache, continuous batching and chat."""
