"""Errors, strict settings, the registries of tasks and model families, fingerprints and seeds."""
