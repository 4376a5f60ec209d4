"""What PLI and DoLa cost against the base model, or with --export, the peak memory of an export.

The methods are interleaved, and each ratio is the median over rounds, so a drift in the machine's speed cancels.
"""

import argparse
import resource
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import torch

from unbluff.api.export import export
from unbluff.engine import Request, load_model
from unbluff.methods import MethodPipeline

TOKENS = 32
# Name -> (sequences, tokens that are given and scored, new tokens)
WORKLOADS = {
    "generating, one prompt": (1, 0, TOKENS),
    "generating, 16 prompts": (16, 0, 8),
    "scoring": (4, TOKENS, 0),
}


def measure_seconds_per_token(
    pipeline: MethodPipeline, sequence_count: int, scored_token_count: int, new_token_count: int, seed: int
) -> float:
    """Prompts are two random tokens, so that neither prefill nor the prefix cache affects the time."""
    ids = torch.randint(
        len(pipeline.model.tokenizer),
        (sequence_count, 2 + scored_token_count),
        generator=torch.Generator().manual_seed(seed),
    )
    requests = [Request(row[:2], row[2:], max_tokens=new_token_count) for row in ids.tolist()]
    start = time.perf_counter()
    tokens = sum(len(result.tokens) for result in pipeline.engine.decode_requests(requests))
    return (time.perf_counter() - start) / tokens


def measure_overhead(name: str, dtype: str, rounds: int, methods: list[str]) -> None:
    specs = ["base", *methods]
    model = load_model(name, dtype=dtype)
    pipelines = {spec: MethodPipeline.from_spec(model, spec) for spec in specs}
    for pipeline in pipelines.values():
        pipeline.model.end_tokens = frozenset()  # every method writes the same number of tokens
    print(f"{name}, {model.depth} blocks, {model.dtype}, {model.device}, {torch.get_num_threads()} threads\n")
    print(f"| Work | base, tokens/s | {' | '.join(specs[1:])} |\n|{'---|' * (len(specs) + 1)}")
    for label, workload in WORKLOADS.items():
        times: dict[str, list[float]] = {spec: [] for spec in specs}
        for round_index in range(rounds + 1):
            for spec in specs[:: -1 if round_index % 2 else 1]:
                seconds = measure_seconds_per_token(pipelines[spec], *workload, seed=round_index)
                if round_index:  # the first round warms up
                    times[spec].append(seconds)
        ratios = [median(t / base for t, base in zip(times[spec], times["base"])) for spec in specs[1:]]
        cells = " | ".join(f"{ratio:.3f}x" for ratio in ratios)
        print(f"| {label} | {1 / median(times['base']):.0f} | {cells} |", flush=True)


def measure_export_memory(name: str) -> None:
    def get_peak_memory() -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    libraries = get_peak_memory()
    with tempfile.TemporaryDirectory() as directory:
        record = export(name, "pli", out=directory, device="cpu")
        size = sum(file.stat().st_size for file in Path(directory).glob("*.safetensors"))
    used = get_peak_memory() - libraries
    print(
        f"Checkpoint {size / 1e6:.0f} MB in {record.dtype}; logits differ by {record.difference:.1e} on reloading"
    )
    print(f"Peak {used / 1e6:.0f} MB beyond the libraries' {libraries / 1e6:.0f} MB: {used / size:.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--methods", nargs="+", default=["pli", "dola", "pli+dola"])
    parser.add_argument("--export", action="store_true")
    arguments = parser.parse_args()
    if arguments.export:
        measure_export_memory(arguments.model)
    else:
        measure_overhead(arguments.model, arguments.dtype, arguments.rounds, arguments.methods)
