"""Files in, documents or episodes out."""
