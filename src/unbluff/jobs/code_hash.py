"""Hashes of code for cache keys: unbluff's source, its libraries and a user's classes."""

import dis
import hashlib
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from unbluff.jobs.ownership import hash_file

_PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
_PRESENTATION_PACKAGES = ("cli/", "server/", "evaluation/report/")  # they compute no cached value
_COMPUTING_LIBRARIES = (
    *("torch", "transformers", "tokenizers", "jinja2", "numpy", "scipy", "scikit-learn"),
    *("bm25s", "PyStemmer", "snowballstemmer"),
)
_LIBRARY_DIRECTORIES = [
    Path(directory).resolve()
    for directory in (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
]
# Class attributes that Python or pydantic derive from the others, or that only describe the source's position.
_DERIVED_ATTRIBUTES = (
    *("__pydantic_", "__signature__", "__annotat", "__dict__", "__weakref__", "__firstlineno__", "_abc_"),
    *("__class_vars__", "__slotnames__", "__dataclass_"),
)


@cache
def hash_installation() -> str:
    """Hash unbluff's source and the versions of the libraries that compute its cached values."""
    digest = hashlib.sha256()
    for path in sorted(_PACKAGE_DIRECTORY.rglob("*.py")):
        if not path.relative_to(_PACKAGE_DIRECTORY).as_posix().startswith(_PRESENTATION_PACKAGES):
            digest.update(path.read_bytes())
    for name in _COMPUTING_LIBRARIES:
        with suppress(PackageNotFoundError):  # some are in extras
            digest.update(f"{name}=={version(name)}".encode())
    return digest.hexdigest()


def hash_class(cls: type) -> str:
    """Hash the code of `cls`, and the user's functions, classes and constants that it references.

    This reads the loaded objects, so it also covers a class from a notebook, which has no source file.
    A library's class or function contributes its name, its version and the hash of its file.
    """
    digest, pending = hashlib.sha256(), list[Any]([cls])
    visited: dict[int, tuple[int, Any]] = {}  # it references each object, so that its id is not reused
    while pending:
        value = pending.pop()
        if value is None or type(value) in (bool, int, float, str, bytes):
            digest.update(f"{value!r},".encode())
        elif id(value) in visited:
            digest.update(f"#{visited[id(value)][0]},".encode())
        else:
            if not isinstance(value, tuple | frozenset | CodeType):  # the compiler may or may not share these
                visited[id(value)] = len(visited), value
            children = _list_children(value)
            digest.update(f"{type(value).__name__}[{len(children)}]".encode())
            pending += children
    return digest.hexdigest()


def _list_children(value: Any) -> list[Any]:
    """Return the objects that determine the behaviour of `value`."""
    match value:
        case torch.Tensor(is_meta=True):
            return [str(value.dtype), tuple(value.shape)]
        case torch.Tensor():
            content = value.detach().to_dense().cpu().contiguous().flatten().view(torch.uint8).numpy()
            return [str(value.dtype), tuple(value.shape), hashlib.sha256(content.data).hexdigest()]
        case list() | tuple():
            return list(value)
        case set() | frozenset():
            return sorted(value, key=repr)
        case dict():
            return list(value.items())
        case CodeType():
            return [
                value.co_code,
                value.co_consts,
                value.co_names,
                value.co_varnames,
                value.co_exceptiontable,
            ]
        case FunctionType():
            return _list_function_children(value)
        case property():
            return [value.fget]
        case type() if not _is_library_module(value.__module__):
            attributes = [item for item in vars(value).items() if not item[0].startswith(_DERIVED_ATTRIBUTES)]
            return [value.__qualname__, value.__bases__, attributes]
        case type():
            return [value.__qualname__, _describe_module(value.__module__)]
        case ModuleType() if not _is_library_module(value.__name__):
            return [item for item in vars(value).items() if not item[0].startswith("__")]
        case ModuleType():
            return [_describe_module(value.__name__)]
    return [type(value), getattr(value, "__wrapped__", None), *_list_instance_state(value)]


def _list_function_children(function: FunctionType) -> list[Any]:
    namespace, closure = function.__globals__, []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the cell is empty
            closure.append(cell.cell_contents)
    if _is_library_module(namespace.get("__name__", "")):  # a decorator's closure has the user's function
        wrapped_functions = [value for value in closure if isinstance(value, FunctionType)]
        return [function.__qualname__, _describe_module(namespace["__name__"]), wrapped_functions]
    children: list[Any] = [function.__code__, function.__defaults__, function.__kwdefaults__, closure]
    if namespace.get("__name__") == "<run_path>":  # a --plugin file, whose top-level statements count too
        children.append(_hash_source_file(namespace["__file__"]))
    for instruction in _iterate_instructions(function.__code__):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            children.append(namespace.get(instruction.argval))
        elif instruction.opname == "IMPORT_NAME":
            children.append(_hash_module_file(instruction.argval))
    return children


def _iterate_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_instructions(constant)


def _list_instance_state(value: Any) -> list[Any]:
    try:
        reduced = value.__reduce_ex__(4)
    except (
        Exception
    ):  # it cannot be pickled, as with a lock or an open file, and the error depends on the type
        return [getattr(value, "__dict__", None)]
    if isinstance(reduced, str):  # the name of a global
        return [reduced]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _is_library_module(name: str) -> bool:
    if name.partition(".")[0] in ("unbluff", *sys.stdlib_module_names):
        return True
    file = getattr(sys.modules.get(name), "__file__", None)
    return name != "__main__" and file is not None and _is_library_file(file)


@cache
def _is_library_file(file: str) -> bool:
    return any(map(Path(file).resolve().is_relative_to, _LIBRARY_DIRECTORIES))


@cache
def _describe_module(name: str) -> str:
    package = sys.modules.get(name.partition(".")[0])
    return f"{name} {getattr(package, '__version__', '')} {_hash_module_file(name)}"


def _hash_module_file(name: str) -> str:
    with suppress(ImportError, ValueError):  # it is absent, or imported relatively
        if (spec := find_spec(name)) and spec.origin:
            return _hash_source_file(spec.origin)
    return ""


def _hash_source_file(file: str) -> str:
    """Return "" for a module that has no file, such as a built-in one."""
    return hash_file(Path(file)) if Path(file).is_file() else ""
