"""File access for all readers: the folder walk, decompression, encodings, and JSON, CSV and Parquet records."""
