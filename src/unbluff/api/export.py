"""Exports methods as a standard transformers checkpoint."""

from pathlib import Path
from typing import Any

from unbluff.api.pipelines import PipelineLoader
from unbluff.backends.local.backend import parse_local_config
from unbluff.checkpoints.adapters import merge_adapters
from unbluff.checkpoints.card import ExportMetadata
from unbluff.checkpoints.merge_steering import check_steering_mergeable
from unbluff.checkpoints.writing import check_methods_exportable, load_unpacked_model, write_checkpoint
from unbluff.data.columns import Columns
from unbluff.data.load import Data
from unbluff.engine import ModelSource
from unbluff.errors import InputError
from unbluff.guard import storage
from unbluff.guard.guard import Guard
from unbluff.jobs.atomic_io import PathLike
from unbluff.methods import MethodPipeline
from unbluff.methods.spec import parse_spec


def export(
    model: ModelSource | None = None,
    method: str | None = None,
    *,
    out: PathLike,
    tokenizer: Any = None,
    guard: Guard | PathLike | None = None,
    without_abstention: bool = False,
    fit_on: Data | None = None,
    columns: Columns | None = None,
    judge: str = "auto",
    chat: bool | None = None,
    device: str = "auto",
    dtype: str = "auto",
) -> ExportMetadata:
    """Write a checkpoint that includes PLI's blocks and any steering vectors, and needs only transformers.

    It is reloaded and verified before it replaces `out`.

    Args:
        method: pli, iti, learned, or pli with either.
        out: The checkpoint's directory.
        guard: Export this guard's blocks and steering vectors.
        without_abstention: Accept that an exported guard always answers.
        dtype: auto keeps the source's dtype. Otherwise float32, bfloat16 or float16.
    """
    loader = PipelineLoader(model, method, tokenizer, guard, fit_on, columns, judge, chat, device, dtype)
    if guard is not None:
        return _export_guard(guard, loader, out, without_abstention)
    if method is None:
        raise InputError("Name the method to export, such as --method pli.")
    check_methods_exportable(loader.methods)

    def build_pipeline() -> MethodPipeline:
        # Adapters are merged first, so that PLI interpolates the merged weights.
        merged_model = merge_adapters(load_unpacked_model(loader.model_source, device, dtype))
        if loader.training_data:
            check_steering_mergeable(merged_model)
        return loader.load_pipeline(merged_model)

    data_name = Path(loader.training_data.name).name if loader.training_data else None
    return write_checkpoint(build_pipeline, out, data_name)


def _export_guard(
    guard: Guard | PathLike, loader: PipelineLoader, out: PathLike, without_abstention: bool
) -> ExportMetadata:
    stored = guard.to_stored() if isinstance(guard, Guard) else storage.read_guard(guard)
    config = parse_local_config(stored.backend_name, stored.backend_state)
    check_methods_exportable(parse_spec(config.method))
    if not without_abstention:
        raise InputError(
            "Weights cannot hold a guard's abstention: an exported model always answers, and the error bound "
            "does not apply to it.\nServe the guard, or add --without-abstention to export only its blocks and "
            "steering vectors."
        )

    def build_pipeline() -> MethodPipeline:
        if isinstance(guard, Guard):
            pipeline = loader.load_pipeline()
            model = load_unpacked_model(pipeline.original, loader.device, loader.dtype)
            return MethodPipeline.from_spec(model, config.method, pipeline.state)
        source, revision = loader.model_source, None
        if source is None:
            source, revision = config.model.name, config.model.revision
        return loader.load_pipeline(
            load_unpacked_model(source, loader.device, loader.dtype, revision) if source else None
        )

    return write_checkpoint(build_pipeline, out, stored.config.dataset_name)
