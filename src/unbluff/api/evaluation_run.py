"""The state that `evaluate`, `search` and `analyze` share: a run's output directory and its recorded settings."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from importlib.metadata import version
from tempfile import TemporaryDirectory
from typing import Any

from unbluff.api.shared import open_work_directory, validate_integer
from unbluff.backends.local.backend import describe_model_setup
from unbluff.data.judge import Judge, load_judge
from unbluff.data.rows import Dataset
from unbluff.data.splits import sample_rows
from unbluff.engine import Model
from unbluff.evaluation.evaluator import Evaluator
from unbluff.evaluation.runs import REPORT_FILE, Run
from unbluff.evaluation.tasks import EvalTask
from unbluff.guard.label_overrides import OverridableJudge
from unbluff.jobs.atomic_io import PathLike
from unbluff.jobs.executor import Executor
from unbluff.jobs.outputs import check_output_directory, update_directory
from unbluff.jobs.ownership import RUN


@dataclass
class EvaluationRun:
    executor: Executor
    judge: Judge
    limit: int | None
    should_save: bool
    settings: dict[str, Any] = field(default_factory=dict)

    def create_evaluator(self, task: EvalTask, model: Model, fit_on: Dataset | None = None) -> Evaluator:
        evaluator = Evaluator(
            task, sample_rows(task.rows, self.limit), model, self.judge, self.executor, fit_on
        )
        self.record_setup(task, describe_model_setup(model, evaluator.prompt))
        self.settings |= {"protocol": task.protocol, "fit_on": fit_on and fit_on.name}
        return evaluator

    def record_setup(self, task: EvalTask, setup: dict[str, Any]) -> None:
        self.settings |= {
            "data": task.name,
            "limit": self.limit,
            "skipped": dict(task.skipped),
            "model": setup["name"],
            "judge": self.judge.name if task.kind == "open" else None,
        }
        self.settings.setdefault("setups", []).append(setup | {"data": task.name})

    def finish_run(self, run: Run) -> dict[str, Any]:
        versions = {name: version(name) for name in ("unbluff", "torch", "transformers")}
        run.settings = self.settings | run.settings | {"versions": versions}
        if self.should_save and self.executor.work_directory:
            from unbluff.evaluation.report import render_report  # matplotlib is slow to import

            with update_directory(self.executor.work_directory) as staging_directory:
                run.save(staging_directory)
                (staging_directory / REPORT_FILE).write_bytes(render_report([run]).encode())
        return run.get_summary()


@contextmanager
def open_evaluation_run(
    task: EvalTask, out: PathLike | None, judge_name: str, device: str, limit: int | None, ray: str | None
) -> Iterator[EvaluationRun]:
    """Without `out`, the cache is in a temporary directory, so that methods still share their fitted state."""
    validate_integer("limit", limit, minimum=1, allow_none=True)
    judge = load_judge(judge_name, device)
    with ExitStack() as exit_stack:
        directory = exit_stack.enter_context(TemporaryDirectory()) if out is None else out
        check_output_directory(directory, RUN)
        executor = exit_stack.enter_context(open_work_directory(directory, ray))
        if task.kind == "open":
            judge.check()
        yield EvaluationRun(
            executor,
            OverridableJudge(judge, executor.work_directory, None),
            limit,
            should_save=out is not None,
        )
