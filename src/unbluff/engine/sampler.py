"""Logits processing and sampling, shared by scoring and decoding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import log
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unbluff.engine.model import Model
from unbluff.engine.tensors import copy_to_device

IMPLAUSIBLE_SCORE = -1000.0  # the score of a forced token outside the plausible set


@dataclass
class ModelOutput:
    """One stream's output at some positions. Distributions are (rows, vocabulary), in float32."""

    model: Model
    final: Tensor
    exits: dict[int, Tensor]

    @cached_property
    def logits(self) -> Tensor:
        return self.model.compute_logits(self.final)

    @cached_property
    def logprobs(self) -> Tensor:
        return self.logits.log_softmax(-1)

    def at_exit(self, index: int) -> Tensor:
        """Log-probabilities from the residual stream after `index` blocks, one of the rule's `exits`."""
        return self.at_exits([index])[:, 0]

    def at_exits(self, indices: Sequence[int], rows: slice = slice(None)) -> Tensor:
        """The same as (rows, exits, vocabulary). The head's weights are read once for all of them."""
        states = torch.stack([self.exits[index][rows] for index in indices], 1)
        return self.model.compute_logits(self.model.apply_final_norm(states)).log_softmax(-1)


@dataclass(frozen=True)
class Rule:
    combine: Callable[[Sequence[ModelOutput]], Tensor] = lambda outputs: outputs[0].logits
    exits: tuple[int, ...] = ()  # of the first stream, for `combine`
    plausibility: float = 0.0  # allow only tokens at least this likely, relative to the first stream's best
    normalised: bool = True  # report the log-softmax of the combined scores, not the scores themselves
    penalty: float = 1.0  # on repeated tokens, when decoding
    among_plausible: bool = False  # normalise over the allowed tokens, which gives sampling probabilities


class SamplingParams(NamedTuple):
    """How a token is selected: it is forced, sampled, or the one at `rank`."""

    forced_token: int | None = None
    rank: int = 0
    temperature: float = 0.0
    generator: torch.Generator | None = None
    previous_tokens: Sequence[int] = ()  # for the repetition penalty


def select_tokens(
    rule: Rule, outputs: Sequence[ModelOutput], params_by_row: Sequence[Sequence[SamplingParams]]
) -> tuple[Tensor, Tensor]:
    """A token and its (score, entropy, margin) for each `SamplingParams`. A row may have several of those."""
    combined = allowed = rule.combine(outputs)
    if rule.plausibility:
        expert = outputs[0].logits
        implausible = expert < expert.amax(-1, keepdim=True) + log(rule.plausibility)
        allowed = combined.masked_fill(implausible, -torch.inf)
    logprobs = (allowed if rule.among_plausible else combined).log_softmax(-1)
    scores = logprobs if rule.normalised else combined
    if rule.plausibility:
        scores = scores.masked_fill(implausible, IMPLAUSIBLE_SCORE)

    params = [param for row_params in params_by_row for param in row_params]
    indices = [
        (row, p.rank, -1 if p.forced_token is None else p.forced_token)
        for row, row_params in enumerate(params_by_row)
        for p in row_params
    ]
    rows, ranks, forced = copy_to_device(np.array(indices), scores.device).T
    with torch.no_grad():
        top = scores.topk(max(2, 1 + max(param.rank for param in params)))
        tokens = torch.where(forced < 0, top.indices[rows, ranks], forced)
        if sampled := [
            i for i, p in enumerate(params) if p.forced_token is None and (p.temperature or rule.penalty != 1)
        ]:
            tokens[sampled] = _sample_tokens(
                allowed[rows[sampled]], [params[i] for i in sampled], rule.penalty
            )
        best_other = top.values[rows, (tokens == top.indices[rows, 0]).long()]
        entropy = -logprobs.exp().mul_(logprobs).nansum(-1)
    score = scores[rows, tokens]
    return tokens, torch.stack([score, entropy[rows], score.detach() - best_other], 1)


def _sample_tokens(scores: Tensor, params: Sequence[SamplingParams], penalty: float) -> Tensor:
    """A token for each row, with penalties and sampling. No row makes the host wait for the device."""
    scores = scores.nan_to_num(0.0, neginf=-torch.inf)  # a NaN is reported through the token's score
    if penalty != 1:
        indices = [np.add(param.previous_tokens, row * scores.shape[1]) for row, param in enumerate(params)]
        flat, flat_indices = scores.view(-1), copy_to_device(np.concatenate(indices), scores.device)
        flat[flat_indices] = torch.where(
            flat[flat_indices] > 0, flat[flat_indices] / penalty, flat[flat_indices] * penalty
        )
    for row_scores, param in zip(scores, params):
        if param.temperature:  # with Gumbel noise, the best token is a sample
            row_scores.div_(param.temperature).sub_(
                torch.empty_like(row_scores).exponential_(generator=param.generator).log_()
            )
    ranks = [0 if param.temperature else param.rank for param in params]
    return scores.topk(max(ranks) + 1).indices[range(len(ranks)), ranks]
