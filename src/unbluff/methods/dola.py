"""Decoding by Contrasting Layers: contrasts the last exit with the most divergent earlier exit."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, Self

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from unbluff.engine import Model, ModelOutput
from unbluff.errors import InputError
from unbluff.methods.base import ONE_OR_MORE, Difference, Edit, Method, find_method

_MAX_BUCKET_SIZE = 20  # the maximum number of blocks that the `low` or `high` bucket spans
_ROW_CHUNK_SIZE = 16  # bounds memory, since each row has one distribution per candidate exit


class DoLa(Difference):
    name: ClassVar[str] = "dola"

    # Exits of the original model. A single one is static DoLa.
    exits: Literal["low", "high"] | Annotated[tuple[int, ...], ONE_OR_MORE, Field(min_length=1)] = "high"
    penalty: PositiveFloat = 1.2

    def settled(self, model: Model, methods: Sequence[Method], state: dict[str, Tensor]) -> Self:
        edit = find_method(methods, Edit)
        exits = [
            edit.map_exit_index(index, model.depth) if edit else index for index in self.early_exits(model)
        ]
        return self.model_copy(update={"exits": tuple(exits)})

    def early_exits(self, model: Model) -> tuple[int, ...]:
        exits, depth = self.exits, model.depth
        if isinstance(exits, str):
            # With tied embeddings, exit 0 only predicts the input token.
            first = int(getattr(model.network.config, "tie_word_embeddings", False))
            low, high = (
                range(first, min((depth + 1) // 2, _MAX_BUCKET_SIZE)),
                range(max((depth + 1) // 2, depth - _MAX_BUCKET_SIZE), depth),
            )
            exits = tuple(index for index in (low if exits == "low" else high) if index % 2 == 0)
        if not exits or not all(0 <= index < depth for index in exits):
            value = self.exits if isinstance(self.exits, str) else list(self.exits)
            raise InputError(
                f"dola: a model with {depth} blocks needs one or more exits from 0 to {depth - 1}, "
                f"got exits={value}."
            )
        return exits

    def scores(self, readings: Sequence[ModelOutput]) -> Tensor:
        (output,) = readings
        exits, expert = self.early_exits(output.model), output.logprobs
        chunks = [slice(start, start + _ROW_CHUNK_SIZE) for start in range(0, len(expert), _ROW_CHUNK_SIZE)]
        return expert - torch.cat(
            [_select_most_divergent_exit(expert[rows], output.at_exits(exits, rows)) for rows in chunks]
        )


def _select_most_divergent_exit(expert: Tensor, candidates: Tensor) -> Tensor:
    """Select from `candidates`, (rows, exits, vocabulary), each row's maximum Jensen-Shannon divergence."""
    if candidates.shape[1] == 1:
        return candidates[:, 0]
    # With s = p + q, twice the divergence is sum(q log q - s log s), plus terms that all exits share.
    q = candidates.exp()
    s = (q + expert.exp()[:, None]).clamp_min_(1e-30)
    divergence = q.mul_(candidates).sub_(s.log().mul_(s)).sum(-1)
    return candidates[torch.arange(len(candidates), device=candidates.device), divergence.argmax(1)]
