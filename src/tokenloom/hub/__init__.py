"""Models in the format of Hugging Face transformers, in and out. Neither PyTorch nor transformers is needed."""
