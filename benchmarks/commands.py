"""Each feature through Python, where the libraries are imported already, and through the command line.

    python benchmarks/commands.py [--model M] [--rows 100]

Both load the model by its name. `server.py` times the server.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from importlib.resources import files

from peers import print_table, time_call

import unbluff


def run_command(line):
    """Run `unbluff` with the arguments in `line`, and return its peak memory in GB."""
    null_streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen([sys.executable, "-m", "unbluff", *line.split()], **null_streams)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"unbluff {line} failed.")
    return usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)


def create_commands(model):
    """Map each command line to the equivalent Python call."""
    with open("rows.jsonl") as file:
        questions = [json.loads(line)["question"] for line in file]
    specs = ["pli(at=12)", "pli(at=24)", "pli(at=[24,28])"]
    return {
        f"fit rows.jsonl --model {model} --judge match --out guard": lambda: unbluff.fit(
            "rows.jsonl", model, judge="match", work="work"
        ),
        "ask guard Why?": lambda: unbluff.load("guard").ask("Why?"),
        "ask guard --file rows.jsonl": lambda: unbluff.load("guard").ask_many(questions),
        "eval sciq --guard guard --limit 32 --judge auto": lambda: unbluff.evaluate(
            "sciq", guard="guard", limit=32, judge="auto"
        ),
        f"search sciq --model {model} --limit 24 --method {' --method '.join(specs)}": lambda: unbluff.search(
            "sciq", model, specs, limit=24
        ),
        f"generate Why? --model {model} --max-new-tokens 32": lambda: unbluff.generate(
            "Why?", model, max_new_tokens=32
        ),
        f"export --model {model} --method pli --out deeper": lambda: unbluff.export(
            model, "pli", out="deeper"
        ),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=100, help="of the demo's questions, to fit on and to ask")
    options = parser.parse_args()
    lines = (files("unbluff.data") / "demo.jsonl").read_text(encoding="utf-8").splitlines()[: options.rows]
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        with open("rows.jsonl", "w") as file:
            file.write("\n".join(lines))
        calls = create_commands(options.model)
        # Commands come first: a child's peak memory counts that of this process.
        commands = {line: time_call(run_command, line) for line in calls}
        for name in unbluff.__all__:
            getattr(unbluff, name)
        print_table(
            ["Command", "Python, s", "Command line, s", "Peak memory, GB"],
            ([f"`{line}`", time_call(call)[1], *commands[line][::-1]] for line, call in calls.items()),
        )


if __name__ == "__main__":
    main()
