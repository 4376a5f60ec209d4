"""A guard on disk: JSON and safetensors files with fixed names, a format version and hashes."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

import safetensors.torch
from pydantic import BaseModel, ConfigDict
from pydantic_core import to_json
from torch import Tensor

from unbluff.backends.protocol import BackendState
from unbluff.errors import InputError
from unbluff.guard.config import GuardConfig
from unbluff.guard.lito_selector import LitoSelector
from unbluff.guard.migration import MIGRATIONS
from unbluff.guard.selector import LinearSelector
from unbluff.jobs.atomic_io import PathLike
from unbluff.jobs.outputs import replace_directory
from unbluff.jobs.ownership import GUARD

VERSION = 2
_PROFILE_FILE, _TENSORS_FILE, _DOCUMENTS_FILE = "profile.json", "tensors.safetensors", "documents.json"


class StoredGuard(NamedTuple):
    """A guard whose backend is not loaded."""

    config: GuardConfig
    selector: LinearSelector | LitoSelector
    backend_name: str
    backend_state: BackendState
    backend_summary: dict[str, Any]


class _Profile(BaseModel):
    """The schema of profile.json. The backend validates `backend_config` against a schema of its own."""

    model_config = ConfigDict(extra="forbid")

    backend: str
    backend_summary: dict[str, Any]  # for reports, which load no model
    backend_config: dict[str, Any]
    selector: Literal["linear", "lito"]
    feature_names: list[str]
    guard: GuardConfig


def write_guard(guard: StoredGuard, directory: PathLike) -> None:
    state = guard.backend_state
    profile = _Profile(
        backend=guard.backend_name,
        backend_summary=guard.backend_summary,
        backend_config=state.config,
        selector="lito" if isinstance(guard.selector, LitoSelector) else "linear",
        feature_names=guard.selector.feature_names,
        guard=guard.config,
    )
    tensors = {
        f"{component}/{name}": tensor.cpu().contiguous()
        for component, values in (state.tensors | {"selector": guard.selector.state_dict()}).items()
        for name, tensor in values.items()
    }
    files = {_PROFILE_FILE: to_json(profile, indent=1), _TENSORS_FILE: safetensors.torch.save(tensors)}
    files |= {_DOCUMENTS_FILE: to_json(state.documents)} if state.documents else {}
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    files[GUARD.record_name] = to_json(
        {"format": GUARD.format_name, "version": VERSION, "sha256": hashes}, indent=1
    )
    with replace_directory(directory, GUARD) as staging_directory:
        for name, content in files.items():
            (staging_directory / name).write_bytes(content)


def is_guard_directory(directory: PathLike) -> bool:
    return (Path(directory).expanduser() / GUARD.record_name).exists()


def read_guard(directory: PathLike) -> StoredGuard:
    """Verify, read and migrate a guard, without loading any model."""
    directory = Path(directory).expanduser()
    if not is_guard_directory(directory):
        cause = f"it has no {GUARD.record_name}" if directory.exists() else "there is no such directory"
        raise InputError(f"{directory} is not a guard: {cause}. `unbluff fit` makes one.")
    with wrap_read_errors(directory, RuntimeError):  # torch raises it for a tensor of the wrong shape
        manifest = json.loads(_read_file(directory / GUARD.record_name))
        version, hashes = manifest["version"], manifest["sha256"]
        if manifest["format"] != GUARD.format_name:
            raise InputError(f"{GUARD.record_name} belongs to another program")
        if version not in (*MIGRATIONS, VERSION):
            raise InputError(f"it has format version {version}, and this release reads up to {VERSION}")
        tensors: dict[str, dict[str, Tensor]] = {}
        for key, tensor in safetensors.torch.load(_read_file(directory / _TENSORS_FILE, hashes)).items():
            component, name = key.split("/", 1)
            tensors.setdefault(component, {})[name] = tensor
        fields = json.loads(_read_file(directory / _PROFILE_FILE, hashes))
        documents = (
            json.loads(_read_file(directory / _DOCUMENTS_FILE, hashes)) if _DOCUMENTS_FILE in hashes else None
        )
        for old_version in range(version, VERSION):
            fields, tensors, documents = MIGRATIONS[old_version](fields, tensors, documents)
        profile = _Profile.model_validate(fields)
        from_state = LitoSelector.from_state if profile.selector == "lito" else LinearSelector.from_state
        selector = from_state(profile.feature_names, tensors.pop("selector"))
    state = BackendState(profile.backend_config, tensors, documents)
    return StoredGuard(profile.guard, selector, profile.backend, state, profile.backend_summary)


@contextmanager
def wrap_read_errors(directory: PathLike, *error_types: type[Exception]) -> Iterator[None]:
    error_types += (ValueError, LookupError, TypeError, RecursionError, safetensors.SafetensorError)
    try:
        yield
    except InputError as error:
        raise InputError(f"Cannot open the guard {directory}: {str(error).rstrip('.')}.") from error
    except error_types as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"Cannot open the guard {directory}: it is damaged ({cause}).") from error


def _read_file(path: Path, hashes: dict[str, str] | None = None) -> bytes:
    if path.is_symlink() or not path.is_file():
        raise InputError(
            f"{path.name} is " + ("a link, which is not followed" if path.is_symlink() else "missing")
        )
    # git can convert the line endings of JSON files to CRLF.
    content = path.read_bytes().replace(b"\r\n", b"\n") if path.suffix == ".json" else path.read_bytes()
    if hashes is not None and hashlib.sha256(content).hexdigest() != hashes[path.name]:
        raise InputError(f"{path.name} is damaged or was edited (its hash differs)")
    return content
