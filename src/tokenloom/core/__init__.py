"""Errors, strict settings I/O, atomic files, fingerprints and seeds."""
