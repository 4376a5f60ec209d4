"""Fits a pipeline's steering vector. Methods get labelled rows from here, and never call the judge."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from unbluff.data.judge import Judge, is_refusal
from unbluff.data.rows import Row
from unbluff.data.splits import flatten_groups, group_dependent_rows
from unbluff.engine import Task
from unbluff.jobs.code_hash import hash_class
from unbluff.jobs.executor import Executor
from unbluff.methods.base import Query
from unbluff.methods.pipeline import MethodPipeline
from unbluff.methods.prompts import Prompt


def fit_steering(
    pipeline: MethodPipeline, prompt: Prompt, rows: Sequence[Row], judge: Judge, executor: Executor
) -> MethodPipeline:
    """Return `pipeline` with its steering fitted on `rows`, or unchanged if it has no steering."""
    if (steering := pipeline.steering) is None:
        return pipeline
    unsteered, rows = pipeline.with_steering(None), flatten_groups(group_dependent_rows(rows))
    if steering.needs_wrong_answers:
        rows = attach_wrong_answers(unsteered, prompt, rows, judge, executor)
    key = (
        unsteered.cache_key,
        hash_class(type(steering)),
        steering.model_dump(exclude={"strength"}),
        prompt,
        rows,
    )
    vector = executor.compute_tensor(lambda: steering.fit(pipeline.model, prompt, rows), key)
    return pipeline.with_steering(steering, vector)


def attach_wrong_answers(
    pipeline: MethodPipeline, prompt: Prompt, rows: Sequence[Row], judge: Judge, executor: Executor
) -> list[Row]:
    """Give each row without a wrong answer the model's greedy answer or, if that is correct, its runner-up."""

    def create_task(row: Row) -> Task[list[str]]:
        request = yield from pipeline.create_request(Query(prompt, row.question, row.context))
        results = yield [request, replace(request, first_rank=1)]
        return [text for result in results if (text := result.text.strip()) and not is_refusal(text)]

    def generate_batch(batch: Sequence[Row]) -> Iterator[list[str]]:
        return pipeline.engine.run_tasks(map(create_task, batch))

    incomplete_rows = [row for row in rows if row.answers and not row.wrong]
    key = "wrong answers", pipeline.cache_key, prompt
    answers = executor.map_items("Collecting wrong answers", generate_batch, incomplete_rows, list[str], key)
    pairs = [(row, text) for texts, row in zip(answers, incomplete_rows) for text in texts]
    errors = [pair for pair, is_correct in zip(pairs, judge.verdicts(pairs)) if not is_correct]
    first_errors = dict(reversed(errors))
    return [replace(row, wrong=(first_errors[row],)) if row in first_errors else row for row in rows]
