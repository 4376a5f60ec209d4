"""Validates and resolves the arguments that several public functions have."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from math import inf
from numbers import Integral
from pathlib import Path
from typing import Any

from unbluff.backends.protocol import RuntimeOptions
from unbluff.engine import ModelSource
from unbluff.errors import InputError
from unbluff.guard.config import GuardConfig
from unbluff.guard.guard import Guard
from unbluff.jobs.atomic_io import PathLike, create_locked_directory
from unbluff.jobs.executor import Executor


def build_model_source(model: Any, tokenizer: Any) -> ModelSource:
    return model if tokenizer is None else (model, tokenizer)


def resolve_guard(guard: Guard | PathLike, model: ModelSource | None, device: str, dtype: str) -> Guard:
    """Return `guard` if it is loaded already, and otherwise load it from that directory."""
    return (
        guard
        if isinstance(guard, Guard)
        else Guard.from_directory(guard, RuntimeOptions(model, device, dtype))
    )


def get_saved_judge(config: GuardConfig) -> str:
    if "://" in config.judge:
        raise InputError(
            f"This guard names the endpoint {config.judge} as its judge, which would receive your key and questions.\n"
            "If you trust it, repeat it with --judge. Or choose another judge."
        )
    return config.judge


@contextmanager
def open_work_directory(directory: PathLike | None, ray: str | None = None) -> Iterator[Executor]:
    """Lock `directory`, and yield an executor that caches its results there and runs on the `ray` cluster."""
    path = None if directory is None else Path(directory).expanduser()
    with ExitStack() as exit_stack:
        if path:
            exit_stack.enter_context(create_locked_directory(path))
        if ray is None:
            yield Executor(path)
        else:
            from unbluff.jobs.cluster import open_worker_pool

            yield Executor(path, exit_stack.enter_context(open_worker_pool(ray)))


def validate_non_empty(**parameters: object) -> None:
    """Reject an empty or blank string, which would otherwise select a default or the working directory."""
    for name, value in parameters.items():
        if isinstance(value, str) and not value.strip():
            raise InputError(f"{name} must not be empty, got {value!r}.")


def validate_integer(
    name: str, value: object, minimum: float = -inf, maximum: float = inf, *, allow_none: bool = False
) -> None:
    is_valid = (
        isinstance(value, Integral) and not isinstance(value, bool) and minimum <= int(value) <= maximum
    )
    if not (is_valid or (allow_none and value is None)):
        limits = (
            f" from {minimum} to {maximum}" if maximum < inf else f" >= {minimum}" if minimum > -inf else ""
        )
        raise InputError(f"{name} must be an integer{limits}, got {value!r}.")
