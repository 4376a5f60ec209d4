"""A model class for lm-evaluation-harness, so that any method runs any of its tasks."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch

from unbluff.engine import Request, Task
from unbluff.errors import InputError, UnbluffError
from unbluff.jobs.progress import track_progress
from unbluff.methods import MethodPipeline, Query, format_spec
from unbluff.methods.prompts import RawPrompt, get_start_token, render_chat_template

try:
    from lm_eval.api.model import LM
    from lm_eval.models.utils import normalize_gen_kwargs
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ImportError:
    raise UnbluffError("lm-eval needs the harness extra: pip install '.[harness]'") from None


class HarnessModel(LM):
    def __init__(self, pipeline: MethodPipeline) -> None:
        """`pipeline` must be built for generation, with its steering fitted."""
        super().__init__()
        self._generation_pipeline, self._tokenizer = pipeline, pipeline.model.tokenizer
        self._scoring_pipeline = pipeline
        if pipeline.contrast:  # a contrast has different rules for scoring and generation
            spec = format_spec(pipeline.methods, include_defaults=True)
            self._scoring_pipeline = MethodPipeline.from_spec(
                pipeline.original, spec, pipeline.state, scoring=True
            )
        self._context_limit = min(stream.context_limit for stream in pipeline.engine.streams)

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        def create_scoring_task(context: str, continuations: list[str]) -> Task[list[tuple[float, bool]]]:
            prefix = context.rstrip()  # lm-eval moves trailing whitespace to the continuation
            continuations = [context[len(prefix) :] + continuation for continuation in continuations]
            results = iter(
                (
                    yield from self._scoring_pipeline.score_answers(
                        self._create_query(prefix), list(filter(None, continuations))
                    )
                )
            )
            scored = (next(results) if continuation else None for continuation in continuations)
            return [
                (float(r.scores.sum()), bool((r.margins >= 0).all())) if r else (0.0, True) for r in scored
            ]

        pairs = groupby((request.args for request in requests), key=lambda pair: pair[0])
        tasks = [
            create_scoring_task(context, [continuation for _, continuation in group])
            for context, group in pairs
        ]
        return [score for scores in _run_tasks(self._scoring_pipeline, tasks, "Scoring") for score in scores]

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        self._check_perplexity_support()

        def create_scoring_task(text: str) -> Task[float]:
            ids = self._tokenizer.encode(text, verbose=False)
            windows = get_rolling_token_windows(ids, get_start_token(self._tokenizer), self._context_limit, 1)
            steering_vector = self._scoring_pipeline.get_steering_vector()
            results = yield [
                Request(ids, continuation_ids, steering_vector=steering_vector)
                for ids, continuation_ids in map(make_disjoint_window, windows)
            ]
            return sum(float(result.scores.sum()) for result in results)

        return _run_tasks(
            self._scoring_pipeline,
            [create_scoring_task(request.args[0]) for request in requests],
            "Scoring texts",
        )

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        def create_generation_task(seed: int, context: str, options: dict[str, Any]) -> Task[str]:
            options = normalize_gen_kwargs(options)
            stops = tuple(filter(None, options["until"]))
            query = self._create_query(context, stop=stops, max_new_tokens=options["max_gen_toks"])
            temperature = float(options.get("temperature", 1)) if options["do_sample"] else 0
            result = yield from self._generation_pipeline.generate_answer(
                query, temperature=temperature, seed=seed, skip_reasoning=False
            )
            text = result.text
            for stop in stops:  # unlike lm-eval, the engine ignores a stop in leading whitespace
                text = text.partition(stop)[0]
            return text

        # lm-eval seeds torch's global generator, from which its own Hugging Face model samples too.
        seeds = torch.randint(2**63 - 1, (len(requests),)).tolist()
        tasks = [create_generation_task(seed, *request.args) for seed, request in zip(seeds, requests)]
        return _run_tasks(self._generation_pipeline, tasks, "Generating")

    @property
    def tokenizer_name(self) -> str:
        return self._generation_pipeline.model.identity.cache_key

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        return render_chat_template(
            self._tokenizer,
            chat_history,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
        )

    def _check_perplexity_support(self) -> None:
        """A perplexity task has no prompt, so a contrast that rewrites the prompt would have no effect."""
        contrast, query = (
            self._scoring_pipeline.contrast,
            self._create_query("Which is the longest river in South America?"),
        )
        if contrast is None:
            return
        (stream_queries,) = self._scoring_pipeline.engine.run_tasks(
            [contrast.queries(self._scoring_pipeline.model, query)]
        )
        if any(stream_query != query for stream_query in stream_queries):
            raise InputError(
                f"The method {self._scoring_pipeline.spec} cannot run a perplexity task: {contrast.name} contrasts two "
                "prompts, and such a task has no prompt.\nUse another task, or a contrast between models or "
                "layers, such as icd(adapter=...), cd or dola."
            )

    def _create_query(self, text: str, **options: Any) -> Query:
        has_start_token = self._tokenizer.bos_token and text.startswith(self._tokenizer.bos_token)
        return Query(
            RawPrompt(
                add_special_tokens=not has_start_token, context_length=self._context_limit + 1, **options
            ),
            text,
        )


def _run_tasks[T](pipeline: MethodPipeline, tasks: list[Task[T]], label: str) -> list[T]:
    return list(track_progress(pipeline.engine.run_tasks(tasks), label, len(tasks)))
