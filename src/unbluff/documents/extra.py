"""The libraries of the `docs` extra."""

import os
from importlib import import_module
from typing import Any

from unbluff.errors import UnbluffError


def import_extra(name: str) -> Any:
    # Importing bm25s starts JAX where that is installed, which would reserve three quarters of the GPU's memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        raise UnbluffError(f"Documents need {error.name}: pip install '.[docs]'") from error
