"""Fused kernels for training on a CPU: matmuls are PyTorch's, and all between two of them is one compiled pass."""

VERSION = 2
"""Raise this with any change to the bits that the kernels give. A run that resumes under another version says so."""
