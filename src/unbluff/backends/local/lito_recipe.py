"""The recipe `lito`: the paper's steering directions, strengths and selector."""

from dataclasses import replace
from typing import Any

from unbluff.backends.candidates import CandidateConfig
from unbluff.backends.local.candidate_generator import CandidateGenerator
from unbluff.backends.protocol import TrainingData, Variant
from unbluff.data.splits import flatten_groups
from unbluff.methods import ITI
from unbluff.methods.iti import PAPER_STRENGTH
from unbluff.methods.steering_trainer import fit_steering

STRENGTH_COUNT = 5
MAX_NEW_TOKENS = 64
_PAPER_ITI_OPTIONS: dict[str, Any] = {"strength": PAPER_STRENGTH, "heads": 48, "direction": "probe_weight"}


def fit_lito_variants(generator: CandidateGenerator, training: TrainingData) -> list[Variant]:
    generator, rows = fit_lito_generator(generator, training), flatten_groups(training.groups)
    candidate_sets = generator.generate_for_rows(rows, training.executor, "Answering training questions")
    backend = replace(generator, adds_unsteered=True)
    return [Variant(backend, training.groups, candidate_sets, training.options.selector)]


def fit_lito_generator(
    generator: CandidateGenerator, training: TrainingData, strength_count: int = STRENGTH_COUNT
) -> CandidateGenerator:
    """The default strengths are multiples of a third of the steering's strength: 5, 10, 15 and so on for ITI."""
    steering, options = generator.pipeline.steering or ITI(), training.options
    if isinstance(steering, ITI):
        steering = ITI(**_PAPER_ITI_OPTIONS | steering.model_dump(exclude_unset=True, exclude_none=True))
    pipeline, rows = (
        generator.pipeline.with_steering(steering),
        options.steering_rows or flatten_groups(training.groups),
    )
    pipeline = fit_steering(pipeline, generator.config.prompt, rows, training.judge, training.executor)
    strengths = options.strengths or [steering.strength * step / 3 for step in range(1, strength_count + 1)]
    configs = tuple(CandidateConfig(strength=strength) for strength in sorted(strengths))
    generator = replace(generator, pipeline=pipeline, adds_unsteered=False)
    return generator.with_config(recipe="lito", first_round=configs, allow_truncated=True)
