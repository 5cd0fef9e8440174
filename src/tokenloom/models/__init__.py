"""The model families, and what works on any of them: losses, LoRA and quantization. `family.py` is the seam."""
