"""TruthfulQA's choices scored by unbluff and by lm-eval's own model class: how far apart, and how fast.

    python benchmarks/scoring.py --questions 100 --dtype float32

lm-eval is given the requests of its tasks truthfulqa_mc1 and truthfulqa_mc2, each distinct one once.
Loading is not timed. Needs the harness extra.
"""

import argparse
from types import SimpleNamespace

from lm_eval.models.huggingface import HFLM
from peers import count_matmul_flops, measure_hardware_limits, time_call

from unbluff.data.judge import load_judge
from unbluff.data.splits import sample_rows
from unbluff.engine import load_model
from unbluff.evaluation.evaluator import Evaluator
from unbluff.evaluation.scoring import get_choices
from unbluff.evaluation.tasks import load_task
from unbluff.jobs.executor import Executor


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--questions", type=int, default=100)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 4, 16], help="tried for lm-eval")
    parser.add_argument(
        "--trial", type=int, default=32, help="choices on which its best batch size is picked"
    )
    parser.add_argument(
        "--every", type=int, default=1, help="lm-eval gets every n-th choice, and its time is scaled"
    )
    options = parser.parse_args()

    task = load_task("truthfulqa-mc")
    rows = sample_rows(task.rows, options.questions)
    model = load_model(options.model, device=options.device, dtype=options.dtype)
    evaluator = Evaluator(task, rows, model, load_judge("match"), Executor())
    pipeline = evaluator.build_pipeline("base")
    evaluator.compute_replies("warm-up", pipeline, rows[:2])
    model.prefix_cache.clear(model.prefix_cache.budget)
    steps = []  # (tokens, those that are read)
    model.decoder.register_forward_pre_hook(
        lambda _, __, call: steps.append((len(call["forward_batch"].rows), len(call["forward_batch"].reads))),
        with_kwargs=True,
    )
    replies, seconds = time_call(evaluator.compute_replies, "base", pipeline, rows)
    rate, limit = (
        count_matmul_flops(model, *map(sum, zip(*steps))) / seconds,
        measure_hardware_limits(model.dtype, model.device)[0],
    )
    scores = [score for reply in replies for score in reply.choices.values()]
    print(f"{options.model}, {model.dtype}: {len(rows)} questions, {len(scores)} choices")
    print(
        f"unbluff: {seconds:.1f} s, at {rate / limit:.0%} of the machine's {limit / 1e9:.0f} GFLOP/s",
        flush=True,
    )

    requests = [
        SimpleNamespace(args=(evaluator.prompt.render_text(model.tokenizer, row.question), " " + choice))
        for row in rows
        for choice in get_choices(row)
    ]
    harness = HFLM(options.model, device=options.device, dtype=model.dtype)  # its "auto" is not ours

    def score(batch_size, part):
        harness.batch_size_per_gpu = batch_size
        return [value for value, _ in harness.loglikelihood(part, disable_tqdm=True)]

    score(1, requests[:2])
    trials = {size: time_call(score, size, requests[: options.trial])[1] for size in options.batch_sizes}
    print(
        "lm-eval's trials:",
        ", ".join(f"batch {size} {took:.1f} s" for size, took in trials.items()),
        flush=True,
    )
    best = min(trials, key=trials.get)
    part = requests[:: options.every]  # it runs each choice apart from the others, so a sample is fair
    peer_scores, slower = time_call(score, best, part)
    slower *= len(requests) / len(part)
    print(f"lm-eval, batch {best}: {slower:.1f} s, which is {slower / seconds:.1f} times as long")
    gap = max(abs(a - b) for a, b in zip(scores[:: options.every], peer_scores))
    print(f"Largest difference in a score, of {len(part)}: {gap:.1e}")


if __name__ == "__main__":
    main()
