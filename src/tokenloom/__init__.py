"""Train next-token models from raw files, with runs that resume bit for bit.

`__init__.pyi` lists the public names. Each is imported on first use, so that `import tokenloom`
costs nothing, and a part that needs no PyTorch never loads it.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
