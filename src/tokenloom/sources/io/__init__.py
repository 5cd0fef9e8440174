"""Bytes to text and records: compression, encodings, JSON, CSV and Parquet."""
