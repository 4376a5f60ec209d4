"""Answering from documents: UNBLUFF_DATA=DIRECTORY python benchmarks/documents.py xquad|recall|speed"""

import argparse
import json
import random
import time
from dataclasses import replace

import numpy as np

import unbluff
from unbluff.backends.requests import AnswerRequest
from unbluff.data.judge import load_judge
from unbluff.data.load import load_data
from unbluff.data.rows import Row
from unbluff.data.splits import flatten_groups, group_dependent_rows
from unbluff.documents import Documents, Index, Passage, embedding, read_documents
from unbluff.engine import load_model
from unbluff.evaluation.metrics import compute_ranking_metrics
from unbluff.jobs.progress import enable_progress, track_progress


def load_questions(split: str, limit: int | None = None) -> list[Row]:
    """Load XQuAD in article order. `limit` selects all the questions of randomly chosen passages."""
    rows = load_data("xquad", split).rows
    selected_rows = set(flatten_groups(group_dependent_rows(rows))[:limit])
    return [row for row in rows if row in selected_rows]


def load_passages(*splits: str) -> list[str]:
    return list(dict.fromkeys(row.context for split in splits for row in load_questions(split)))


def remove_contexts(rows: list[Row]) -> list[Row]:
    return [replace(row, context=None) for row in rows]


def compute_recall(index: Index, rows: list[Row]) -> dict[str, float]:
    """Return how often the first hit, or one of the first three, is part of the question's gold passage."""
    is_relevant = np.array(
        [
            [
                index.passages[hit.passage_index].text in row.context
                for hit in index.search_passages(row.question, 3)
            ]
            for row in rows
        ]
    )
    return {"recall_at_1": is_relevant[:, 0].mean(), "recall_at_3": is_relevant.any(1).mean()}


def score_guard(guard: unbluff.Guard, rows: list[Row]) -> dict[str, float | None]:
    answers = list(
        track_progress(
            guard.answer_requests([AnswerRequest(row.question) for row in rows]), "Answering", len(rows)
        )
    )
    best = [answer.candidates[answer.best_index].text for answer in answers]
    is_correct = load_judge("match").verdicts(list(zip(rows, best)))
    is_answered = np.array([not answer.abstained for answer in answers])
    return compute_ranking_metrics([answer.probability for answer in answers], is_correct) | {
        "best_accuracy": np.mean(is_correct),
        "answered": is_answered.mean(),
        "answered_wrongly": (is_answered & ~np.array(is_correct)).mean(),  # of all questions
        "error_bound": guard.error_bound,
    }


def run_xquad(arguments: argparse.Namespace) -> None:
    train, test = load_questions("train", arguments.limit), load_questions("test", arguments.limit)
    model = load_model(arguments.model, budget=80_000)  # holds all the passages, so that each is read once
    options = {"judge": "match", "work": arguments.work}
    guard = unbluff.fit(
        remove_contexts(train),
        model,
        docs=load_passages("train", "test"),
        embedder=arguments.embedder,
        **options,
    )
    print_record(
        "documents",
        train=len(train),
        test=len(test),
        **score_guard(guard, test),
        **compute_recall(guard.backend.index, test),
    )
    training_index = Index.from_documents(
        read_documents(load_passages("train")), arguments.embedder, guard.backend.index
    )
    train, test = train[:: arguments.every], test[:: arguments.every]
    print_record(
        "test articles removed",
        test=len(test),
        **score_guard(replace(guard, backend=replace(guard.backend, index=training_index)), test),
    )
    closed_book_guard = unbluff.fit(remove_contexts(train), model, keep_going=True, **options)
    print_record("closed book", train=len(train), test=len(test), **score_guard(closed_book_guard, test))


def run_recall(arguments: argparse.Namespace) -> None:
    """Measure recall on the training articles' questions, with and without embeddings."""
    documents = read_documents(load_passages("train", "test"))
    for embedder in ("none", arguments.embedder):
        index = Index.from_documents(documents, embedder)
        print_record(
            "recall", **index.get_summary(), **compute_recall(index, load_questions("train", arguments.limit))
        )


def run_speed(arguments: argparse.Namespace) -> None:
    """Passages of five random sentences from XQuAD. Random vectors cost a search what real ones do."""
    rng, sentences = random.Random(0), " ".join(load_passages("train", "test")).split(". ")
    texts = [Passage("", "", ". ".join(rng.sample(sentences, 5))) for _ in range(arguments.passages)]
    start = time.perf_counter()
    index = Index.from_documents(Documents(texts), "none")
    print_record("indexing", passages=len(texts), seconds=time.perf_counter() - start)
    shape = len(texts), 1, len(embedding.embed_question(embedding.DEFAULT_EMBEDDER, "Ready?"))
    vectors = np.random.default_rng(0).standard_normal(shape, np.float32) / shape[2] ** 0.5
    for searched in (index, replace(index, embedder=embedding.DEFAULT_EMBEDDER, vectors=vectors)):
        times = []
        for row in load_questions("train", arguments.limit or 200):
            start = time.perf_counter()
            searched.search_passages(row.question, 3)
            times.append(1000 * (time.perf_counter() - start))
        print_record(
            "search", embedder=searched.embedder, median_ms=np.median(times), p95_ms=np.quantile(times, 0.95)
        )


def print_record(name: str, **values: object) -> None:
    print(json.dumps({"run": name, **values}), flush=True)


if __name__ == "__main__":
    runs = {"xquad": run_xquad, "recall": run_recall, "speed": run_speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", choices=runs)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--embedder", default="auto")
    parser.add_argument(
        "--limit", type=int, help="at most this many training questions, and as many test ones"
    )
    parser.add_argument("--every", type=int, default=1, help="the two side runs take every n-th question")
    parser.add_argument("--passages", type=int, default=100_000, help="for speed")
    parser.add_argument("--work", help="a cache directory for fitting")
    with enable_progress():
        arguments = parser.parse_args()
        runs[arguments.run](arguments)
