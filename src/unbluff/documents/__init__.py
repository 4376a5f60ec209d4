"""Parsing, chunking and retrieval of documents. The `docs` extra is imported on first use."""

import lazy_loader

# `__init__.pyi` lists the names. They are imported on first use, so that parsing does not import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
