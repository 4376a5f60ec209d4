"""Runs the steps of a long job, locally or on workers, and caches each under a hash of its inputs."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import safetensors.torch
from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json
from torch import Tensor

from unbluff.jobs.atomic_io import write_file_atomically
from unbluff.jobs.code_hash import hash_installation
from unbluff.jobs.progress import track_progress


class MapFunction(Protocol):
    """Applies a per-batch function to all items, and returns the records in the items' order."""

    def __call__[Item, Record](
        self, function: Callable[[Sequence[Item]], Iterable[Record]], items: Sequence[Item]
    ) -> Iterable[Record]: ...


def map_locally[Item, Record](
    function: Callable[[Sequence[Item]], Iterable[Record]], items: Sequence[Item]
) -> Iterable[Record]:
    return function(items)


def hash_values(*parts: Any) -> str:
    """Return 24 hex digits that identify `parts`: JSON values, dataclasses, pydantic models and tensors."""

    def hash_tensor(tensor: Tensor) -> str:
        return hashlib.sha256(safetensors.torch.save({"": tensor.contiguous()})).hexdigest()

    return hashlib.sha256(to_json(parts, fallback=hash_tensor)).hexdigest()[:24]


@dataclass(frozen=True)
class Executor:
    work_directory: Path | None = None  # None disables the cache
    map_fn: MapFunction = map_locally

    def map_items[Item, Record](
        self,
        label: str,
        function: Callable[[Sequence[Item]], Iterable[Record]],
        items: Sequence[Item],
        record_type: type[Record],
        key: Any,
    ) -> Iterator[Record]:
        """Yield one record per item. Each is cached by the item and `key`, so overlapping samples share records."""
        compute_records, path = partial(self.map_fn, function), self._get_cache_path(".log", key)
        records = (
            map_with_journal(path, record_type, items, hash_values, compute_records)
            if path
            else compute_records(items)
        )
        return track_progress(records, label, len(items))

    def compute_tensor(self, function: Callable[[], Tensor], key: Any) -> Tensor:
        """Return the tensor that is cached under `key`, or else call `function` and cache its result."""
        path = self._get_cache_path(".safetensors", key)
        if path and path.exists():
            return safetensors.torch.load(path.read_bytes())["value"]
        value = function().contiguous()
        if path:
            write_file_atomically(path, safetensors.torch.save({"value": value}))
        return value

    def _get_cache_path(self, suffix: str, *key: Any) -> Path | None:
        if self.work_directory is None:
            return None
        (self.work_directory / "cache").mkdir(exist_ok=True)
        return self.work_directory / "cache" / (hash_values(hash_installation(), *key) + suffix)


def map_with_journal[Item, Record](
    path: Path,
    record_type: type[Record],
    items: Sequence[Item],
    get_key: Callable[[Item], str],
    compute_records: Callable[[Sequence[Item]], Iterable[Record]],
) -> Iterator[Record]:
    """Yield one record per item, in order. Records that `path` lacks are computed and appended to it."""
    adapter, item_keys = TypeAdapter(record_type), [get_key(item).encode() for item in items]
    missing_items, records = dict(zip(item_keys, items)), {}
    with path.open("ab+") as file:
        file.seek(0)
        valid_byte_count = 0
        for line in file:
            if line.endswith(b"\n"):
                valid_byte_count += len(line)
                item_key, _, text = line.partition(b" ")
                if item_key in missing_items:
                    with suppress(ValidationError):
                        records[item_key] = adapter.validate_json(text)
                        del missing_items[item_key]
        file.truncate(valid_byte_count)  # removes a partial line after a crash or a full disk
        new_records = iter(compute_records(list(missing_items.values())) if missing_items else ())
        for item_key in item_keys:
            if item_key not in records:
                records[item_key] = next(new_records)
                file.write(b"%s %s\n" % (item_key, adapter.dump_json(records[item_key])))
                file.flush()
            yield records[item_key]
