"""Trains ICD's weak model."""

from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from unbluff.api.pipelines import create_question_prompt
from unbluff.api.shared import build_model_source, validate_integer
from unbluff.data.columns import Columns
from unbluff.data.downloads import fetch_file
from unbluff.data.load import Data, load_data
from unbluff.data.rows import Dataset
from unbluff.engine import ModelSource, load_model
from unbluff.errors import InputError
from unbluff.jobs.atomic_io import PathLike
from unbluff.jobs.outputs import replace_directory
from unbluff.jobs.ownership import ADAPTER
from unbluff.methods.induce import AdapterMetadata, AdapterTrainingConfig, import_peft, train_adapter
from unbluff.methods.prompts import Prompt


def induce(
    data: Data,
    model: ModelSource,
    *,
    out: PathLike,
    tokenizer: Any = None,
    columns: Columns | None = None,
    prompt: PathLike | None = None,
    chat: bool | None = None,
    limit: int | None = None,
    rank: int = 8,
    rate: float = 5e-4,
    epochs: int = 5,
    batch: int = 16,
    seed: int = 0,
    device: str = "auto",
    dtype: str = "auto",
) -> AdapterMetadata:
    """Train a LoRA adapter on wrong answers, for `icd(adapter=OUT)`.

    Args:
        data: halueval, or questions with a `wrong` column.
        out: The adapter's directory.
        limit: The maximum number of questions, counted from the first.
        rank: The LoRA rank.
        rate: The initial learning rate, which decays to zero.
        epochs: The number of passes over the wrong answers.
        batch: The number of examples in one optimizer step.
        seed: The seed of the initial weights and the example order.
    """
    import_peft()
    validate_integer("limit", limit, minimum=1, allow_none=True)
    try:
        config = AdapterTrainingConfig(rank=rank, rate=rate, epochs=epochs, batch=batch, seed=seed)
    except ValidationError as error:
        raise InputError("{loc[0]}: {msg}, got {input!r}.".format(**error.errors()[0])) from None
    dataset = (
        _load_halueval() if isinstance(data, str) and data == "halueval" else load_data(data, columns=columns)
    )
    rows = [row for row in dataset.rows if row.wrong][:limit]
    if not rows:
        raise InputError(
            f"{dataset.name} has no wrong answers to train on.\nAdd a column named wrong, or use halueval."
        )
    template = Prompt.from_file(prompt, dataset.name) if prompt else None

    with replace_directory(out, ADAPTER) as staging_directory:
        unpacked_model = load_model(
            build_model_source(model, tokenizer), device=device, dtype=dtype, pack=False
        )
        if template is None:
            template = create_question_prompt(unpacked_model, chat)
        elif chat is not None:
            template = template.model_copy(update={"chat": chat})
        return train_adapter(unpacked_model, template, rows, config, staging_directory)


def _load_halueval() -> Dataset:
    """Merge the two files, which have different hallucinations for the same questions. ICD uses no passage."""
    parts = [load_data(fetch_file(f"halueval/qa_{kind}-turn_data.json")).rows for kind in ("one", "multi")]
    return Dataset("halueval", load_data([replace(row, context=None) for part in parts for row in part]).rows)
