"""Which checkpoint a model came from, and whether two models are equal apart from dtype and device."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import isclose
from typing import Any

import torch
from torch import Tensor

_HALF_DTYPES = (torch.bfloat16, torch.float16)
_NORM_TOLERANCE = 2**-8 + 2**-11  # the relative rounding errors of bfloat16 and float16
_CHUNK_SIZE = 2**20
_PROBE_TEXT = "Which tokens does THIS  text get?\n\tdéjà vu, 1234.5 km², 東京"
# Config entries that do not affect the logits, by a part of their name.
_IGNORED_SETTINGS = (
    "dtype", "name_or_path", "version", "architectures", "auto_map", "cache", "drop", "initializer", "label",
    "output_attentions", "output_hidden_states", "output_router_logits", "return_dict", "token_id",
    "task_specific", "transformers", "implementation", "tie_word",
)  # fmt: skip


@dataclass(frozen=True)
class Signature:
    """What is compared beyond the signs of the weights."""

    settings: dict[str, str]  # flattened config entries and the tokenizer's behaviour, as JSON values
    checksums: tuple[str, ...]  # of all weights, rounded to each of `_HALF_DTYPES`
    norms: tuple[float, ...]  # of each weight tensor, sorted
    half_dtype: str | None  # the 16-bit dtype that the weights were in, if any

    def has_equal_weights(self, other: "Signature") -> bool:
        # float32 weights rounded to bfloat16 and to float16 share no checksum, so only their norms can be compared.
        if self.half_dtype and other.half_dtype and self.half_dtype != other.half_dtype:
            return all(isclose(a, b, rel_tol=_NORM_TOLERANCE) for a, b in zip(self.norms, other.norms))
        return any(a == b for a, b in zip(self.checksums, other.checksums))


@dataclass(frozen=True)
class Identity:
    name: str  # a hub id or an absolute directory; empty for a model that exists only in memory
    revision: str | None
    fingerprint: str  # of the vocabulary, the chat template and the signs of a sample of the weights
    signature: Signature | None = field(default=None, repr=False, hash=False)  # absent from early guards

    @property
    def cache_key(self) -> str:
        """A hash that changes with any weight or setting that affects the model's outputs."""
        return _hash_json([self.fingerprint, self.signature and vars(self.signature)])

    def describe_difference(self, actual: "Identity") -> str | None:
        """How `actual` differs from this stored identity, or None if it is the same model in any dtype."""
        if actual.fingerprint != self.fingerprint:
            return "other weights or another tokenizer"
        if not (self.signature and actual.signature):
            return None
        # A setting that only one side has was added or removed by a release of transformers.
        for name, expected in self.signature.settings.items():
            if (value := actual.signature.settings.get(name, expected)) != expected:
                return f"{name}={value} instead of {expected}"
        return None if self.signature.has_equal_weights(actual.signature) else "other weights"


def compute_identity(name: str, revision: str | None, network: Any, tokenizer: Any) -> Identity:
    weights = [weight.detach() for weight in network.parameters()]
    settings = dict(_flatten_settings(network.config.get_text_config().to_dict()))
    settings["tokenization"] = _hash_json(tokenizer.encode(_PROBE_TEXT))
    *checksums, norms = map(sorted, zip(*map(_summarize_weight, weights)))
    half_dtype = str(network.dtype) if network.dtype in _HALF_DTYPES else None
    signature = Signature(settings, tuple(map(_hash_json, checksums)), tuple(norms), half_dtype)
    return Identity(name, revision, _compute_fingerprint(weights, tokenizer), signature)


def _summarize_weight(weight: Tensor) -> tuple[Any, ...]:
    """The sums of each chunk's bit patterns in each of `_HALF_DTYPES`, and then the Euclidean norm."""
    chunks = weight.flatten().split(_CHUNK_SIZE)
    sums = [
        torch.stack([chunk.to(dtype).view(torch.int16).sum(dtype=torch.int32) for chunk in chunks]).tolist()
        for dtype in _HALF_DTYPES
    ]
    norm = torch.stack([chunk.float().norm() for chunk in chunks]).norm().item()
    return *sums, float(f"{norm:.5g}")


def _compute_fingerprint(weights: list[Tensor], tokenizer: Any) -> str:
    samples = (weight.flatten()[:: weight.numel() // 4096 + 1] for weight in weights)
    digests = [hashlib.sha256(sample.cpu().signbit().numpy().tobytes()).hexdigest() for sample in samples]
    return _hash_json([sorted(digests), tokenizer.get_vocab(), tokenizer.chat_template])


def _flatten_settings(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in config.items():
        if any(part in str(name) for part in _IGNORED_SETTINGS):
            continue
        if isinstance(value, dict):
            yield from _flatten_settings(value, f"{prefix}{name}.")
        else:
            is_integral = isinstance(value, float) and value.is_integer()  # 10000.0 equals 10000
            yield f"{prefix}{name}", json.dumps(int(value) if is_integral else value, default=str)


def _hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
