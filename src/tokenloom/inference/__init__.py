"""Using a trained model: loading, text generation, policies and export."""
