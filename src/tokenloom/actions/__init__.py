"""Robot motion to tokens and back, with a guaranteed bound. It needs neither PyTorch nor transformers."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
