"""Train next-token models from raw files, with runs that resume bit for bit.

`__init__.pyi` lists the public names. Each is imported on first use, so that `import tokenloom`
costs nothing, and a part that needs no PyTorch never loads it.
"""

import importlib

import lazy_loader

# `train` names both a subpackage and the function. Python binds the subpackage here only when it
# is first imported, so import it now and give the name back.
importlib.import_module("tokenloom.train")
del globals()["train"]

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
