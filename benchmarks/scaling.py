"""How the time and memory of `fit` and `ask --file` grow with the number of questions.

    python benchmarks/scaling.py [--rows 1000 10000]

It uses the tests' toy model, so that the model's cost is negligible beside the library's.
"""

import argparse
import json
import os
import random
import sys
import tempfile
from pathlib import Path

from commands import run_command
from peers import print_table, time_call

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))


def measure_commands(toy, count):
    rng, path = random.Random(0), Path(f"{count}.jsonl")
    rows = ({"question": f"{rng.getrandbits(40):x}?", "answer": ["w", "x"]} for _ in range(count))
    path.write_text("\n".join(map(json.dumps, rows)))
    lines = {
        "fit": f"fit {path} --model {toy.model} --prompt {toy.prompt} --judge match --out guard{count}",
        "ask --file": f"ask guard{count} --file {path}",
    }
    return [[f"`{name}`", f"{count:,}", *time_call(run_command, line)[::-1]] for name, line in lines.items()]


if __name__ == "__main__":
    from toy import build_toy

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 10000])
    counts = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        toy = build_toy(Path(directory))
        rows = (row for count in counts for row in measure_commands(toy, count))
        print_table(["Command", "Questions", "Seconds", "Peak memory, GB"], rows)
