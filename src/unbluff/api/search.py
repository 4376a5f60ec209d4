"""Searches for PLI's settings."""

from collections.abc import Sequence
from typing import Any

from unbluff.api.evaluation_run import open_evaluation_run
from unbluff.api.shared import build_model_source, validate_non_empty
from unbluff.data.columns import Columns
from unbluff.data.load import Data
from unbluff.data.splits import sample_rows
from unbluff.engine import ModelSource, load_model
from unbluff.errors import InputError
from unbluff.evaluation.benchmarks.eval_datasets import EVAL_ONLY_DATASETS
from unbluff.evaluation.search import search_pli_settings, split_development_test
from unbluff.evaluation.tasks import load_task
from unbluff.jobs.atomic_io import PathLike
from unbluff.methods import PLI
from unbluff.methods.spec import parse_spec


def search(
    data: Data,
    model: ModelSource,
    methods: str | Sequence[str] = (),
    *,
    tokenizer: Any = None,
    limit: int | None = None,
    protocol: str | None = None,
    prompt: PathLike | None = None,
    chat: bool | None = None,
    columns: Columns | None = None,
    out: PathLike | None = None,
    ray: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
) -> dict[str, Any]:
    """Choose PLI's positions, blend and schedule on half of the questions, and score the winner on the rest.

    The result is like that of `evaluate`, with the selected spec under "winner".

    Args:
        methods: A candidate such as pli(at=[8,24]), instead of the default candidates. May be repeated.
    """
    validate_non_empty(data=data, model=model, protocol=protocol, prompt=prompt, out=out, ray=ray)
    candidates = [_parse_candidate(spec) for spec in ([methods] if isinstance(methods, str) else methods)]
    protocol = protocol or (None if isinstance(data, str) and data in EVAL_ONLY_DATASETS else "choice")
    task = load_task(data, protocol, prompt, chat, columns)
    with open_evaluation_run(task, out, "match", device, limit, ray) as evaluation:
        split_development_test(task, sample_rows(task.rows, limit))
        loaded_model = load_model(build_model_source(model, tokenizer), device=device, dtype=dtype)
        run = search_pli_settings(evaluation.create_evaluator(task, loaded_model), candidates)
        return evaluation.finish_run(run) | {"winner": run.settings["winner"]}


def _parse_candidate(spec: str) -> PLI:
    match parse_spec(spec):
        case (PLI() as candidate,):
            return candidate
    raise InputError(f"Each of methods must be pli with its options and no other method, got {spec!r}.")
