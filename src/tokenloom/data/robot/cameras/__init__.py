"""A run's camera frames: which cameras it uses, their checks, and the cache that they are decoded into."""
