"""An action tokenizer with a guaranteed error bound: action chunks to tokens and back.

It needs neither PyTorch nor transformers. Names are imported on first use, because numba is slow to import.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
