"""The maths, on plain tensors: layers, the encoders and heads made of them, and the tower that joins those."""

import lazy_loader

# Lazy, so that reading a job does not wait for torch. The names are listed in __init__.pyi.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
