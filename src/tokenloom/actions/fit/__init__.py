"""Fitting the action tokenizer: reading the episodes once, learning each vocabulary, and measuring the result."""
