"""The `faq` backend returns a stored answer verbatim. It loads no language model."""

from unbluff.backends.faq.backend import FaqBackend

__all__ = ["FaqBackend"]
