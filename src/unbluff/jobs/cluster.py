"""Maps a per-batch function over a Ray cluster, with one loaded model per worker."""

import logging
import math
import os
import socket
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary

import torch

from unbluff.errors import InputError, UnbluffError

try:
    import ray
    from ray.exceptions import RayActorError, RayTaskError
    from ray.util import ActorPool
except ImportError:
    if sys.version_info >= (3, 15):
        raise UnbluffError(
            "--ray needs Python 3.14, because Ray has no build for later versions yet.\n"
            "Create a Python 3.14 environment, and run there: pip install '.[ray]'"
        ) from None
    raise UnbluffError("--ray needs the ray extra: pip install '.[ray]'") from None

from unbluff.engine import Model
from unbluff.jobs import serialization
from unbluff.jobs.executor import MapFunction
from unbluff.jobs.local_cluster import start_local_cluster
from unbluff.jobs.progress import log_message

_LOGGING_OPTIONS = {"logging_level": logging.ERROR, "log_to_driver": False}  # standard output is for results
_MAX_RETRIES = 3  # per batch, after its worker has died
_MAX_WORKER_CPUS = 8
_CPU_BATCH_SIZE, _GPU_BATCH_SIZE = 64, 512  # the maximum number of items


@contextmanager
def open_worker_pool(address: str) -> Iterator[MapFunction]:
    requested = {
        resource: _read_worker_setting(resource, minimum) for resource, minimum in (("CPU", 1), ("GPU", 0))
    }
    with connect_to_ray(address), closing(_WorkerPool(requested)) as workers:
        yield workers


@ray.remote(max_restarts=-1, max_task_retries=_MAX_RETRIES)
class _Worker:
    def run_batch(self, references: list[Any], index: int, items: Sequence[Any]) -> tuple[int, list[Any]]:
        """`references` wraps the function's reference in a list, so that Ray does not fetch it for every batch."""
        return index, list(serialization.get_object(references[0])(items))


class _WorkerPool:
    """The workers start at the first call, when the model's GPU count is known."""

    def __init__(self, requested: dict[str, int | None]) -> None:
        self._requested = requested
        self._actors: list[Any] = []
        self._model_references: WeakKeyDictionary[Model, Any] = WeakKeyDictionary()
        self._max_batch_size = _CPU_BATCH_SIZE

    def __call__[Item, Record](
        self, function: Callable[[Sequence[Item]], Iterable[Record]], items: Sequence[Item]
    ) -> Iterator[Record]:
        function_reference = serialization.put_object(function, self._get_model_reference)
        if not self._actors:
            self._start_workers()
        # Each worker gets at minimum two batches, so that a slow worker does not leave the others idle.
        batch_size = min(self._max_batch_size, math.ceil(len(items) / (2 * len(self._actors)))) or 1
        batches = enumerate(items[start : start + batch_size] for start in range(0, len(items), batch_size))
        finished_batches = ActorPool(self._actors).map_unordered(
            lambda actor, batch: actor.run_batch.remote([function_reference], *batch), batches
        )
        try:
            yield from _reorder_batches(finished_batches)
        except RayTaskError as error:
            raise error.cause from error
        except RayActorError as error:
            raise UnbluffError(
                "A Ray worker died repeatedly. It may be out of memory, or unbluff may not be installed "
                f"on its machine. Ray reports: {str(error).strip().splitlines()[-1]}"
            ) from error

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)

    def _get_model_reference(self, model: Model) -> Any:
        if model not in self._model_references:
            self._model_references[model] = serialization.put_model(model)
        return self._model_references[model]

    def _start_workers(self) -> None:
        is_split = any(
            len({weight.device for weight in model.network.parameters()}) > 1
            for model in self._model_references
        )
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        worker_resources, worker_count = plan_workers(
            nodes, ray.available_resources(), self._requested, torch.cuda.device_count() if is_split else 1
        )
        log_message(
            f"Ray: {worker_count} workers, each with {worker_resources['CPU']} CPUs and {worker_resources['GPU']} GPUs"
        )
        # Ray leaves all GPUs visible to a worker that requests none.
        environment = (
            {} if worker_resources["GPU"] else {"runtime_env": {"env_vars": {"CUDA_VISIBLE_DEVICES": ""}}}
        )
        worker = _Worker.options(  # type: ignore[attr-defined]
            num_cpus=worker_resources["CPU"], num_gpus=worker_resources["GPU"], **environment
        )
        self._actors = [worker.remote() for _ in range(worker_count)]
        self._max_batch_size = _GPU_BATCH_SIZE if worker_resources["GPU"] else _CPU_BATCH_SIZE


def plan_workers(
    nodes: Sequence[dict[str, float]],
    available: dict[str, float],
    requested: dict[str, int | None],
    model_gpu_count: int,
) -> tuple[dict[str, int], int]:
    """Return the resources of one worker, and the number of workers that fit on the cluster."""
    gpu_count = requested["GPU"]
    if gpu_count is None:
        gpu_count = model_gpu_count if any(node.get("GPU") for node in nodes) else 0
    min_node_cpus = min((int(node["CPU"]) for node in nodes if node.get("CPU")), default=1)
    worker_resources = {
        "CPU": requested["CPU"] or (1 if gpu_count else max(1, min(min_node_cpus // 2, _MAX_WORKER_CPUS))),
        "GPU": gpu_count,
    }

    def count_fitting_workers(resources: dict[str, float]) -> int:
        return min(
            int(resources.get(resource, 0) // amount)
            for resource, amount in worker_resources.items()
            if amount
        )

    if not (worker_count := sum(map(count_fitting_workers, nodes))):
        raise InputError(
            f"No machine of the Ray cluster has {worker_resources['CPU']} CPUs and {gpu_count} GPUs for a worker."
        )
    return worker_resources, max(
        1, min(worker_count, count_fitting_workers(available))
    )  # on a full cluster, one worker is queued


def _reorder_batches[Record](finished_batches: Iterable[tuple[int, list[Record]]]) -> Iterator[Record]:
    buffered_batches: dict[int, list[Record]] = {}
    next_index = 0
    for index, records in finished_batches:
        buffered_batches[index] = records
        while next_index in buffered_batches:
            yield from buffered_batches.pop(next_index)
            next_index += 1


def _read_worker_setting(resource: str, minimum: int) -> int | None:
    value = os.environ.get(f"UNBLUFF_WORKER_{resource}S")
    if value and not (value.isdecimal() and int(value) >= minimum):
        raise InputError(f"UNBLUFF_WORKER_{resource}S must be an integer >= {minimum}, got {value!r}.")
    return int(value) if value else None


@contextmanager
def connect_to_ray(address: str, **resources: Any) -> Iterator[None]:
    """Connect for the duration of the block. An existing connection is reused, and stays open."""
    if ray.is_initialized():
        yield
        return
    try:
        if address == "local":
            start_local_cluster(**_LOGGING_OPTIONS, **resources)
        else:
            _join_cluster(address)
        yield
    finally:
        ray.shutdown()


def _join_cluster(address: str) -> None:
    try:
        if address != "auto":
            url = urlsplit(address if "://" in address else "//" + address)
            if not (url.hostname and url.port):
                raise ValueError("it must be local, auto, HOST:PORT or ray://HOST:PORT")
            socket.create_connection((url.hostname, url.port), 10).close()  # Ray would retry for minutes
        ray.init(address, **_LOGGING_OPTIONS)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot use the Ray address {address!r}: {str(error).rstrip('.')}.") from None
