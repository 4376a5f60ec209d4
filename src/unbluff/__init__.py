"""Makes an open language model answer truthfully, or say that it does not know."""

import lazy_loader

# `__init__.pyi` lists the public names. Each is imported on first use, so that `--help` does not import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
