"""What a search over 20 sets of PLI positions costs, beside evaluating each set on all the questions.

    python benchmarks/search.py --questions 400

The search's time includes scoring its winner, the base and the control on the test half. Loading is not timed.
"""

import argparse
import time

from unbluff.data.judge import load_judge
from unbluff.data.splits import sample_rows
from unbluff.engine import load_model
from unbluff.evaluation.evaluator import Evaluator
from unbluff.evaluation.search import create_position_candidates, search_pli_settings
from unbluff.evaluation.tasks import load_task
from unbluff.jobs.executor import Executor
from unbluff.methods.spec import format_spec


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--questions", type=int, default=817)
    parser.add_argument(
        "--every", type=int, default=1, help="evaluate only every nth set, and scale the time up"
    )
    parser.add_argument("--refine", action="store_true", help="search the blend and the schedule too")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()

    task = load_task("truthfulqa-mc")
    model = load_model(options.model, device=options.device, dtype=options.dtype)
    evaluator = Evaluator(
        task, sample_rows(task.rows, options.questions), model, load_judge("match"), Executor()
    )
    candidates = create_position_candidates(model)
    evaluator.compute_replies("warm-up", evaluator.build_pipeline("base"), evaluator.rows[:2])

    start = time.perf_counter()
    run = search_pli_settings(evaluator, () if options.refine else candidates)
    search_seconds = time.perf_counter() - start
    print(f"{run.conclusion}\nSearch over {len(candidates)} sets: {search_seconds:.0f} s", flush=True)

    specs = [format_spec([pli]) for pli in candidates[:: options.every]]
    start = time.perf_counter()
    for spec in specs:
        evaluator.compute_replies(spec, evaluator.build_pipeline(spec), evaluator.rows)
    evaluation_seconds = (time.perf_counter() - start) * len(candidates) / len(specs)
    print(f"{len(candidates)} evaluations, {len(specs)} of them run: {evaluation_seconds:.0f} s")
    print(f"The search costs {search_seconds / evaluation_seconds:.2f} of that.")


if __name__ == "__main__":
    main()
