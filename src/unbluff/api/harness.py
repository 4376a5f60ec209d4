"""Runs lm-evaluation-harness's tasks under any method."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from unbluff.api.pipelines import PipelineLoader
from unbluff.api.shared import validate_integer
from unbluff.data.columns import Columns
from unbluff.data.load import Data
from unbluff.engine import ModelSource
from unbluff.errors import InputError
from unbluff.evaluation.harness import HarnessModel
from unbluff.evaluation.leaderboard import compute_leaderboard_scores
from unbluff.guard.guard import Guard
from unbluff.jobs.atomic_io import PathLike

_SEED_PARAMETERS = ("random_seed", "numpy_random_seed", "torch_random_seed", "fewshot_random_seed")


def harness_model(
    model: ModelSource | None = None,
    method: str | None = None,
    *,
    tokenizer: Any = None,
    guard: Guard | PathLike | None = None,
    fit_on: Data | None = None,
    columns: Columns | None = None,
    judge: str = "auto",
    chat: bool = False,
    device: str = "auto",
    dtype: str = "auto",
) -> HarnessModel:
    """Return a model for `lm_eval.simple_evaluate`.

    Args:
        guard: Use this guard's method, without its abstention.
        chat: Use the model's chat template, also when a steering vector is fitted.
    """
    loader = PipelineLoader(model, method, tokenizer, guard, fit_on, columns, judge, chat, device, dtype)
    return HarnessModel(loader.load_pipeline())


def run_harness_tasks(
    tasks: Sequence[str],
    *,
    limit: int | None = None,
    shots: int | None = None,
    seed: int | None = None,
    tasks_from: PathLike | None = None,
    **model_options: Any,
) -> dict[str, Any]:
    """Return each task's metrics, and the rescaled scores of the tasks that belong to the leaderboard.

    Args:
        limit: The maximum number of questions of each task, counted from the first.
        shots: The number of few-shot examples. By default, the task's.
        seed: The seed for sampling and few-shot examples. By default, lm-eval's.
        tasks_from: A directory of custom tasks, which replace lm-eval's.
        model_options: The arguments of `harness_model`.
    """
    validate_integer("limit", limit, minimum=1, allow_none=True)
    validate_integer("shots", shots, minimum=0, allow_none=True)
    validate_integer("seed", seed, minimum=0, maximum=2**32 - 1, allow_none=True)  # NumPy's range
    if tasks_from and not Path(tasks_from).is_dir():
        raise InputError(f"--tasks-from must be a directory, got {tasks_from}.")
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    # Indexing lm-eval's thousands of built-in tasks is slow, so it is skipped with `tasks_from`.
    manager = TaskManager(include_path=tasks_from and str(tasks_from), include_defaults=tasks_from is None)
    for task in set(tasks) - set(manager.all_tasks):
        raise InputError(f"{tasks_from or 'lm-eval'} has no task named {task}.")
    output = simple_evaluate(
        harness_model(**model_options),
        tasks=list(tasks),
        task_manager=manager,
        limit=limit,
        num_fewshot=shots,
        apply_chat_template=model_options.get("chat", False),
        **({} if seed is None else dict.fromkeys(_SEED_PARAMETERS, seed)),
    )
    results = {
        task: {
            name.removesuffix(",none"): value
            for name, value in metrics.items()
            if "," in name and isinstance(value, float)
        }
        for task, metrics in output["results"].items()
    }
    return {"tasks": results, "leaderboard": compute_leaderboard_scores(output)}
