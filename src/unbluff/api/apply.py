"""Applies methods to a transformers model in memory."""

from typing import Any

from unbluff.api.pipelines import PipelineLoader
from unbluff.checkpoints.standalone import create_standalone_model
from unbluff.data.columns import Columns
from unbluff.data.load import Data
from unbluff.engine import ModelSource, load_model
from unbluff.errors import InputError
from unbluff.methods import Contrast
from unbluff.methods.pipeline import find_method
from unbluff.methods.spec import format_spec


def apply_methods(
    model: ModelSource,
    method: str,
    *,
    tokenizer: Any = None,
    fit_on: Data | None = None,
    columns: Columns | None = None,
    judge: str = "auto",
    chat: bool | None = None,
    device: str = "auto",
    dtype: str = "auto",
) -> Any:
    """Return a transformers model with the edit and the steering of `method`, which shares `model`'s weights.

    `model` is unchanged. The result's `generate` steers from the last prompt token, as `unbluff.generate` does.
    Its `forward` steers every position, unless it is given `prompt_length`. Its `method_spec` attribute is
    the spec with every option resolved.
    """
    loader = PipelineLoader(model, method, tokenizer, None, fit_on, columns, judge, chat, device, dtype)
    if contrast := find_method(loader.methods, Contrast):
        raise InputError(
            f"method={method!r} includes {contrast.name}, which changes the scores after the model has run and "
            "cannot be part of it. Use unbluff.generate, unbluff.evaluate or unbluff.harness_model."
        )
    pipeline = loader.load_pipeline(load_model(loader.model_source, device=device, dtype=dtype, pack=False))
    source_config = getattr(model[0] if isinstance(model, tuple) else model, "config", None)
    attention = getattr(source_config, "_attn_implementation", None)
    network = create_standalone_model(pipeline.model, pipeline.get_steering_vector(), attention or "eager")
    network.method_spec = format_spec(
        [part for part in (pipeline.edit, pipeline.steering) if part], include_defaults=True
    )
    return network
