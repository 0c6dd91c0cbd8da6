"""Find the features inside a language model and test whether they are real."""

import lazy_loader

__version__ = "0.1.0"

# The names in __init__.pyi load on first use, so that `unmix --help` does not import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
