"""The main table of the PLI paper: every model, method and dataset, without and with PLI. It needs a GPU.

    python benchmarks/pli_table.py OUTPUT_DIRECTORY

The paper's models are gated on the Hugging Face Hub, so run `hf auth login` first. `--model` runs every method
on another model instead. OUTPUT_DIRECTORY gets ICD's adapters and one run per model and dataset, and a rerun
resumes. Output is one JSON line per model, dataset and method.
"""

import argparse
import gc
import json
from pathlib import Path

import unbluff
from unbluff.jobs.progress import enable_progress

DATASETS = ("truthfulqa-mc", "factor-news", "factor-wiki", "factor-expert", "strategyqa", "gsm8k")
LLAMA_2 = "meta-llama/Llama-2-7b-chat-hf"
METHODS_BY_MODEL = {
    "meta-llama/Meta-Llama-3-8B-Instruct": ("base", "iti", "sh2", "dola", "icd"),
    "mistralai/Mistral-7B-Instruct-v0.2": ("base", "icd"),
    LLAMA_2: ("base", "icd"),
    "meta-llama/Llama-2-13b-chat-hf": ("cd",),  # the CD row of Llama 2 has the 13B expert and the 7B amateur
}


def evaluate_model(model, methods, options):
    """Evaluate each of `methods` without and with PLI on `options.datasets`, and print the results."""
    directory = options.output_directory / model.strip("/").replace("/", "--")
    runtime = {"device": options.device, "dtype": options.dtype}
    adapter = directory / f"adapter-{Path(options.induce_data).stem}-{options.induce_limit or 'all'}"
    if "icd" in methods and not adapter.exists():
        unbluff.induce(options.induce_data, model, out=adapter, limit=options.induce_limit, **runtime)
        gc.collect()
    arguments = {
        "icd": f"(adapter={json.dumps(str(adapter))})",
        "cd": f"(amateur={json.dumps(options.amateur)})",
    }
    specs = [method + arguments.get(method, "") for method in methods]
    specs += ["pli" if spec == "base" else f"pli+{spec}" for spec in specs]
    for dataset in options.datasets:
        run = unbluff.evaluate(
            dataset,
            model,
            specs,
            protocol="pli-paper",
            limit=options.limit,
            out=directory / dataset,
            **runtime,
        )
        for result in run["results"]:
            fields = ("model", "method", "role", "n", "metrics", "versus_base", "versus_without_pli")
            print(json.dumps({"data": dataset} | {field: result[field] for field in fields}), flush=True)
        gc.collect()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--model", help="a model to use instead of the paper's")
    parser.add_argument("--amateur", default=LLAMA_2, help="CD's smaller model, with the same vocabulary")
    parser.add_argument("--methods", nargs="+", choices=("base", "iti", "sh2", "dola", "cd", "icd"))
    parser.add_argument("--datasets", nargs="+", choices=DATASETS, default=DATASETS)
    parser.add_argument("--limit", type=int, help="the size of a fixed sample of each dataset (default: all)")
    parser.add_argument(
        "--induce-data",
        default="halueval",
        help="ICD's training data (default: 500 questions of HaluEval; the paper uses about 10,000)",
    )
    parser.add_argument(
        "--induce-limit", type=int, help="the number of those questions to use (default: all)"
    )
    parser.add_argument("--device", default="auto")
    parser.add_argument("--dtype", default="auto")
    options = parser.parse_args()

    methods_by_model = METHODS_BY_MODEL
    if options.model:
        methods_by_model = {options.model: ("base", "iti", "sh2", "dola", "cd", "icd")}
        if options.amateur == LLAMA_2 and "cd" in (options.methods or ["cd"]):
            parser.error("--model needs --amateur, or --methods without cd")
    for model, methods in methods_by_model.items():
        if selected := [method for method in methods if method in (options.methods or methods)]:
            evaluate_model(model, selected, options)


if __name__ == "__main__":
    with enable_progress():
        main()
