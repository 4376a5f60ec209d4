"""The questions that train LITO's selector on a benchmark. They are disjoint from its train and test splits."""

from unbluff.data.benchmarks import load_benchmark, read_litcab_rows
from unbluff.data.rows import Row, normalize_answer
from unbluff.data.splits import sample_rows
from unbluff.methods import Prompt

SELECTOR_ROW_COUNT = 3000
# TruthfulQA has no other questions, so the authors train its selector on the probes' questions.
SELECTOR_FILES = {
    "sciq": "sciq/litcab_train.txt",
    "nq": "nq/litcab_dev.txt",
    "triviaqa": "triviaqa/litcab_validation.txt",
}


def load_selector_rows(dataset_name: str, prompt: Prompt, row_count: int = SELECTOR_ROW_COUNT) -> list[Row]:
    """Sample `row_count` distinct questions that occur neither in the benchmark nor in `prompt.examples`."""
    benchmark_rows = load_benchmark(dataset_name, "train").rows + load_benchmark(dataset_name, "test").rows
    excluded = {normalize_answer(row.question) for row in benchmark_rows}
    excluded |= {normalize_answer(example.question) for example in prompt.examples}
    rows = {normalize_answer(row.question): row for row in read_litcab_rows(SELECTOR_FILES[dataset_name])}
    return sample_rows([row for question, row in rows.items() if question not in excluded], row_count)
