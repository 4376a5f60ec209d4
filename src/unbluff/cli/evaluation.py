"""The commands that score models and guards: `eval`, `search`, `analyze`, `report` and `harness`."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

import unbluff
from unbluff.cli.options import add_options
from unbluff.cli.printing import print_run


@add_options("api/evaluate.py:evaluate")
def run_evaluation(*, plugin: list[Path] | None = None, as_json: bool = False, **options: Any) -> None:
    """Score a guard, or models with methods, on questions with known answers."""
    print_run(unbluff.evaluate(**options), as_json, options["out"])


@add_options("api/search.py:search")
def run_search(*, as_json: bool = False, **options: Any) -> None:
    """Select PLI's settings on half of the questions, and score the winner on the rest."""
    print_run(unbluff.search(**options), as_json, options["out"])


@add_options("api/analyze.py:analyze")
def run_analysis(
    kind: Annotated[str, Argument(metavar="KIND")],
    data: Annotated[list[str] | None, Argument(metavar="[DATA]...", help="By default, the paper's.")] = None,
    *,
    plugin: list[Path] | None = None,
    as_json: bool = False,
    **options: Any,
) -> None:
    """Run one of the papers' analyses. With --out, its report has the plots.

    \b
    overhead   time and memory of each method
    kl         the KL divergence between adjacent layers
    exits      scores from early exits
    positions  PLI's positions and number of blocks
    blends     PLI's interpolation methods
    cases      the answers that a method repairs and breaks
    probes     each attention head's probe accuracy
    strength   accuracy by steering strength
    tradeoff   a guard's truthfulness against its accuracy
    selectors  LITO's LSTM against an MLP
    rungs      TA by the number of steering strengths
    transfer   each dataset's selector on the others
    """
    print_run(unbluff.analyze(kind, *(data or ()), **options), as_json, options["out"])


@add_options("api/report.py:report")
def write_report(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Directories of runs or guards.")],
    **options: Any,
) -> None:
    """Write a self-contained HTML page, or tables of scores, for runs and guards."""
    print(unbluff.report(*runs, **options))


@add_options("api/harness.py:harness_model", "api/harness.py:run_harness_tasks")
def run_harness(
    tasks: Annotated[
        list[str], Argument(metavar="TASK...", help="lm-eval's tasks or groups, such as leaderboard.")
    ],
    *,
    plugin: list[Path] | None = None,
    as_json: bool = False,
    **options: Any,
) -> None:
    """Run lm-evaluation-harness's tasks under any method."""
    from unbluff.api.harness import run_harness_tasks

    with redirect_stdout(sys.stderr):
        output = run_harness_tasks(tasks, **options)
    if as_json:
        print(json.dumps(output))
        return
    for task, metrics in {**output["tasks"], "leaderboard, rescaled": output["leaderboard"]}.items():
        for name, value in metrics.items():
            print(f"{task:<40} {name:<28} {value:.4f}")
