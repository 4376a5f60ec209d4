"""Saves a checkpoint, verifies it by reloading it with transformers alone, and then moves it to its destination."""

import gc
import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig, utils

from unbluff.checkpoints.adapters import has_merged_adapter, merge_adapters
from unbluff.checkpoints.card import ExportMetadata, write_card
from unbluff.checkpoints.merge_steering import build_export_network
from unbluff.engine import Engine, Model, ModelSource, Request, load_model
from unbluff.engine.linear import PackedLinear
from unbluff.engine.loading import wrap_load_errors
from unbluff.engine.memory import release_memory
from unbluff.errors import InputError, UnbluffError
from unbluff.jobs.atomic_io import PathLike
from unbluff.jobs.outputs import replace_directory
from unbluff.jobs.ownership import EXPORT
from unbluff.jobs.progress import log_message
from unbluff.methods import PLI, Contrast, Method, MethodPipeline
from unbluff.methods.pipeline import find_method
from unbluff.methods.spec import format_spec

_TEST_TEXT = "Q: Which café opened first, in 1887?\nA: I do not know."
_TEST_TOKEN_COUNT = 24
# Relative to the logits' standard deviation. In half precision the engine's attention rounds differently.
_TOLERANCES = {"float32": 1e-3, "float16": 0.1, "bfloat16": 0.1}


@dataclass(frozen=True)
class _ExpectedOutputs:
    """The values that the reloaded checkpoint must reproduce."""

    tokenizer: Any
    tokens: list[int]
    logits: Tensor


def check_methods_exportable(methods: Sequence[Method]) -> None:
    if contrast := find_method(methods, Contrast):
        raise InputError(
            f"Weights cannot represent {contrast.name}: a contrast changes the scores after the model has run, at "
            "every step.\nExport the rest, or use the method through `unbluff generate` or a guard."
        )


def load_unpacked_model(source: ModelSource, device: str, dtype: str, revision: str | None = None) -> Model:
    """Load `source` with unpacked weights. The dtype `auto` selects that of its checkpoint."""
    if isinstance(source, Model) and any(
        isinstance(layer, PackedLinear) for layer in source.network.modules()
    ):
        return load_unpacked_model(source.identity.name, device, dtype, source.identity.revision)
    if not isinstance(source, str | os.PathLike):
        return load_model(source, dtype=dtype)
    if dtype == "auto":
        with wrap_load_errors(os.fspath(source)):
            stored_dtype = AutoConfig.from_pretrained(
                source, revision=revision, trust_remote_code=False
            ).dtype
        dtype = _format_dtype(stored_dtype) if _format_dtype(stored_dtype) in _TOLERANCES else "float32"
    return load_model(source, device=device, dtype=dtype, revision=revision, pack=False)


def write_checkpoint(
    build_pipeline: Callable[[], MethodPipeline], out: PathLike, fitted_on: str | None = None
) -> ExportMetadata:
    """Export the result of `build_pipeline`. It is called here, so that its model can be freed before the reload."""
    with replace_directory(out, EXPORT) as directory:
        metadata, expected = _save_model(build_pipeline(), directory, Path(out), fitted_on)
        gc.collect()
        release_memory()
        log_message("Reloading the checkpoint")
        metadata.difference = _compute_reload_difference(directory, expected)
        if not metadata.difference <= _TOLERANCES[metadata.dtype]:
            raise UnbluffError(
                f"Nothing was exported: after reloading, this {metadata.family} model's logits differ by "
                f"{metadata.difference:.1%} of their standard deviation. Its config cannot describe the edit, or "
                "its precision is too low (try --dtype float32)."
            )
        gc.collect()
        _save_tokenizer(expected.tokenizer, directory)
        write_card(directory, metadata)
    return metadata


def _save_model(
    pipeline: MethodPipeline, directory: Path, out: Path, fitted_on: str | None
) -> tuple[ExportMetadata, _ExpectedOutputs]:
    check_methods_exportable(pipeline.methods)
    model, steering_vector, identity = pipeline.model, pipeline.get_steering_vector(), pipeline.model.identity
    if identity.name == str(out.expanduser().resolve()):
        raise InputError(f"{out} is the model that is being exported. Choose another directory.")
    release_memory()
    log_message("Writing the checkpoint")
    merged_model = merge_adapters(model)
    network = build_export_network(merged_model, steering_vector)
    # Saving rejects some generation settings that loading accepts, so those are written as they are.
    settings, network.generation_config = network.generation_config, GenerationConfig()
    network.save_pretrained(directory, max_shard_size="5GB")
    settings.to_json_file(directory / "generation_config.json")
    copy_auxiliary_files(model, directory)
    for file in directory.glob("*.safetensors"):  # safetensors creates them with mode 0600
        shutil.copymode(directory / "config.json", file)

    token_ids = model.tokenizer.encode(_TEST_TEXT)[:_TEST_TOKEN_COUNT]
    request = Request(
        token_ids[:1],
        [*token_ids[1:], 0],
        steering_vector=steering_vector,
        steer_prompt=True,
        exits=(model.depth,),
    )
    (result,) = Engine([model]).score_requests([request])
    assert result.exits is not None
    logits = model.compute_logits(model.apply_final_norm(result.exits[:, 0])).cpu()
    metadata = ExportMetadata(
        source=Path(identity.name).name if Path(identity.name).is_absolute() else identity.name or "A model",
        on_hub=bool(identity.name) and not Path(identity.name).is_absolute(),
        revision=identity.revision,
        fingerprint=identity.fingerprint,
        method=format_spec(
            [method for method in (pipeline.edit, pipeline.steering) if method], include_defaults=True
        ),
        insertions=pipeline.edit.compute_ratios(pipeline.original.depth)
        if isinstance(pipeline.edit, PLI)
        else {},
        steered=steering_vector is not None,
        fitted_on=fitted_on if steering_vector is not None else None,
        merged_adapter=has_merged_adapter(merged_model),
        blocks=model.depth,
        source_family=model.network.config.model_type,
        family=network.config.model_type,
        dtype=_format_dtype(model.dtype),
    )
    return metadata, _ExpectedOutputs(model.tokenizer, token_ids, logits)


@torch.no_grad()
def _compute_reload_difference(directory: Path, expected: _ExpectedOutputs) -> float:
    with wrap_load_errors(str(directory)):
        network, loading_info = AutoModelForCausalLM.from_pretrained(
            directory, attn_implementation="eager", output_loading_info=True, trust_remote_code=False
        )
    if mismatched_keys := sorted([*loading_info["missing_keys"], *loading_info["unexpected_keys"]]):
        raise UnbluffError(f"Nothing was exported: {mismatched_keys[0]} is lost on reloading in this family.")
    logits = network(torch.tensor([expected.tokens]), use_cache=False).logits[0]
    return float((logits - expected.logits).square().mean().sqrt() / expected.logits.std())


def _save_tokenizer(tokenizer: Any, directory: Path) -> None:
    tokenizer.save_pretrained(directory)
    with wrap_load_errors(str(directory)):
        reloaded = AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
    if (reloaded.encode(_TEST_TEXT), reloaded.chat_template) != (
        tokenizer.encode(_TEST_TEXT),
        tokenizer.chat_template,
    ):
        raise UnbluffError("Nothing was exported: the tokenizer is not the same after reloading.")


def _format_dtype(dtype: torch.dtype | None) -> str:
    return str(dtype).removeprefix("torch.")


_PROCESSOR_FILES = (
    utils.PROCESSOR_NAME,
    utils.IMAGE_PROCESSOR_NAME,
    utils.VIDEO_PROCESSOR_NAME,
    utils.AUDIO_TOKENIZER_NAME,
    utils.LEGACY_PROCESSOR_CHAT_TEMPLATE_FILE,
)


def copy_auxiliary_files(model: Model, output_directory: Path) -> None:
    """Copy the SentencePiece model, which llama.cpp reads, and a multimodal model's processor files."""
    vocabulary_file = Path(getattr(model.tokenizer, "vocab_file", None) or "")
    if vocabulary_file.suffix == ".model" and vocabulary_file.is_file():
        shutil.copyfile(vocabulary_file, output_directory / vocabulary_file.name)
    if model.config is model.network.config:  # it has no vision or audio part
        return
    source_paths = _locate_processor_files(model.identity.name, model.identity.revision)
    for name, path in source_paths.items():
        shutil.copyfile(path, output_directory / name)
    if not source_paths:
        log_message(
            "The source of this multimodal model has no processor files, so the export has none either."
        )


def _locate_processor_files(source: str, revision: str | None) -> dict[str, str]:
    if not source or (Path(source).is_absolute() and not Path(source).is_dir()):  # it exists only in memory
        return {}
    with wrap_load_errors(source):
        names = [name for name in _PROCESSOR_FILES if utils.has_file(source, name, revision=revision)]
        return {name: utils.cached_file(source, name, revision=revision) for name in names}
