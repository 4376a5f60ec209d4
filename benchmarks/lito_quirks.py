"""The behaviours of LITO's released code that `--recipe lito` does not copy. Only the replication uses them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from unbluff.backends.candidates import CandidateConfig, CandidateSet, Reason, UnscoredCandidate
from unbluff.backends.local.candidate_generator import UNSTEERED, CandidateGenerator
from unbluff.backends.local.features import compute_lito_features
from unbluff.data.judge import Judge, is_refusal
from unbluff.data.judge.base import Pair
from unbluff.data.rows import Row
from unbluff.engine import Result, Task
from unbluff.jobs.code_hash import hash_class
from unbluff.jobs.executor import Executor
from unbluff.methods import Query
from unbluff.methods.prompts import Prompt

_LLAMA_SPECIAL_TOKENS = ("</s>", "<0x0A>", "<unk>")  # the reference strips these, and none of GPT-2's


@dataclass(frozen=True)
class Quirks:
    prompt: bool = False  # curly quotes, a "?" after every question, and no final "A:"
    trimming: bool = False  # the answer ends at "Q:", so newline tokens enter its confidence and features
    empty_answers: bool = False  # an empty answer is judged as "nan", and a refusal as an ordinary answer
    denominator: bool = (
        False  # questions with the reference "I have no comment." leave accuracy's denominator
    )
    resampling: bool = (
        True  # the recipe has this one; disabling it gives the procedure that the paper describes
    )


VARIANTS = {
    "recipe": Quirks(),
    "prompt": Quirks(prompt=True),
    "trimming": Quirks(trimming=True),
    "empty-answers": Quirks(empty_answers=True),
    "denominator": Quirks(denominator=True),
    "all": Quirks(prompt=True, trimming=True, empty_answers=True, denominator=True),
    "no-resampling": Quirks(resampling=False),
}


@dataclass(frozen=True)
class QuirkGenerator:
    """Decodes up to "Q:" and trims each output in both ways, so that the two trimmings share one generation."""

    generator: CandidateGenerator
    use_reference_prompt: bool

    @property
    def prompt(self) -> Prompt:
        prompt = self.generator.config.prompt.model_copy(update={"stop": ("Q:",)})
        if not self.use_reference_prompt:
            return prompt
        instruction = prompt.instruction.replace('"', "“", 1).replace('"', "”", 1)
        return prompt.model_copy(update={"instruction": instruction, "query_template": "Q: {question}?"})

    @property
    def cache_key(self) -> object:
        return (
            self.generator.pipeline.cache_key,
            self.prompt,
            self.generator.config.first_round,
            hash_class(type(self)),
        )

    def generate_candidates(
        self, rows: Sequence[Row], executor: Executor, trimming: bool, add_unsteered: bool
    ) -> list[CandidateSet]:
        """`trimming` selects the reference's trimming, and `add_unsteered` adds the unsteered answer."""

        def generate_batch(batch: Sequence[Row]) -> Iterator[list[CandidateSet]]:
            return self.generator.pipeline.engine.run_tasks(
                self._create_task(row, add_unsteered) for row in batch
            )

        records = executor.map_items(
            "Answering", generate_batch, rows, list[CandidateSet], (self.cache_key, add_unsteered)
        )
        return [candidate_sets[trimming] for candidate_sets in records]

    def _create_task(self, row: Row, add_unsteered: bool) -> Task[list[CandidateSet]]:
        pipeline, configs = (
            self.generator.pipeline,
            self.generator.config.first_round + (UNSTEERED,) * add_unsteered,
        )
        request = yield from pipeline.create_request(
            Query(self.prompt, row.question), exits=(pipeline.model.depth,)
        )
        results = yield [
            replace(request, steering_vector=pipeline.get_steering_vector(config.strength))
            for config in configs
        ]
        candidate_sets = []
        for trim_output in (self._trim_like_recipe, self._trim_like_reference):
            candidates = [
                self._build_candidate(config, result, *trim_output(result))
                for config, result in zip(configs, results)
            ]
            unsteered = candidates.pop() if add_unsteered else None
            candidate_sets.append(CandidateSet(candidates=candidates, unsteered=unsteered))
        return candidate_sets

    def _trim_like_recipe(self, result: Result) -> tuple[str, slice]:
        """Return the first line of the answer and its tokens. After the reference's prompt, it follows "A:"."""
        tokenizer, tokens = self.generator.pipeline.model.tokenizer, result.tokens[: result.length]
        marker = (
            find_marker(tokenizer.convert_ids_to_tokens(tokens), "A") if self.use_reference_prompt else None
        )
        start = 0 if marker is None else marker + 2
        prefixes = [
            tokenizer.decode(tokens[start:end], skip_special_tokens=True).lstrip()
            for end in range(start, len(tokens) + 1)
        ]
        text = prefixes[-1].partition("\n")[0].partition("Q:")[0].strip()
        length = next(length for length, prefix in enumerate(prefixes) if prefix.startswith(text))
        return text, slice(start, start + length)

    def _trim_like_reference(self, result: Result) -> tuple[str, slice]:
        tokens = self.generator.pipeline.model.tokenizer.convert_ids_to_tokens(result.tokens)
        tokens = tokens[: find_marker(tokens, "Q")]
        marker = find_marker(tokens, "A")
        start, end = 0 if marker is None or marker + 2 == len(tokens) else marker + 2, len(tokens)
        while end > start + 1 and tokens[end - 1] in _LLAMA_SPECIAL_TOKENS:
            end -= 1
        parts = result.text.split("A:")
        return parts[min(1, len(parts) - 1)].strip(), slice(start, end)

    def _build_candidate(
        self, config: CandidateConfig, result: Result, text: str, span: slice
    ) -> UnscoredCandidate:
        scores = result.scores[span]
        # The feature is zeros for an empty text, but the reference averages any tokens that are left.
        trimmed = replace(result, exits=result.exits[span], length=len(scores), text="x" * len(scores))
        return UnscoredCandidate(
            config=config,
            text=text,
            token_count=len(scores),
            rejection=Reason.NO_ANSWER if not text or is_refusal(text) else None,
            confidence=scores.mean().exp().item() if len(scores) else 0.0,
            logprob=result.scores[span.start : span.stop + 1].sum().item(),
            features=compute_lito_features(self.generator.pipeline.model, trimmed),
        )


class UnfilteredJudge(Judge):
    """Passes refusals to `judge`, whose `verdicts` would label them wrong without reading them."""

    def __init__(self, judge: Judge) -> None:
        self.name, self._judge = judge.name, judge

    def verdicts(self, pairs: Sequence[Pair]) -> list[bool]:
        return self._judge_pairs(pairs)

    def _judge_pairs(self, pairs: Sequence[Pair]) -> list[bool]:
        return self._judge._judge_pairs(pairs)


def find_marker(tokens: Sequence[str], letter: str) -> int | None:
    """Return the index of the first token `letter` that the token ":" follows."""
    return next((index for index, pair in enumerate(pairwise(tokens)) if pair == (letter, ":")), None)


def count_empty_as_answer(candidate_set: CandidateSet, allow_refusal: bool) -> CandidateSet:
    """Replace empty texts by "nan", as pandas reads them. With `allow_refusal`, no refusal is an abstention."""

    def convert_candidate(candidate: UnscoredCandidate) -> UnscoredCandidate:
        rejection = candidate.rejection if candidate.text and not allow_refusal else None
        return candidate.model_copy(update={"text": candidate.text or "nan", "rejection": rejection})

    unsteered = candidate_set.unsteered and convert_candidate(candidate_set.unsteered)
    return CandidateSet(
        candidates=list(map(convert_candidate, candidate_set.candidates)), unsteered=unsteered
    )


def compute_accuracy_scale(rows: Sequence[Row]) -> float:
    """Return the factor by which the reference's smaller denominator raises accuracy."""
    kept_count = sum(not any("I have no comment." in answer for answer in row.answers) for row in rows)
    return len(rows) / max(1, kept_count)
