"""The NLI model. torch and transformers are imported on first use."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from unbluff.errors import InputError, UnbluffError
from unbluff.jobs.progress import log_message

DEFAULT_NLI_MODEL = "cross-encoder/nli-deberta-v3-base"
_TRAINED_TOKENS = 512


class Claim(NamedTuple):
    premise: str
    hypothesis: str


class EntailmentModel:
    def __init__(self, device: str = "auto", model: str = DEFAULT_NLI_MODEL) -> None:
        self.scores: dict[Claim, dict[str, float]] = {}  # cached class probabilities
        self._device, self._name = device, model

    def load_model(self) -> None:
        _ = self._encoder

    def compute_cache_key(self) -> tuple[str, list[str]]:
        """Load the model, and return a hash of its weights and settings together with its class labels."""
        from unbluff.engine.identity import compute_identity

        identity = compute_identity(self._name, None, self._encoder.network, self._encoder.tokenizer)
        return identity.cache_key, _get_labels(self._encoder.network)

    def predict_entailment(self, claims: Sequence[Claim]) -> list[bool]:
        """Return whether entailment is the top class of each claim."""
        if uncached_claims := [claim for claim in dict.fromkeys(claims) if claim not in self.scores]:
            self._score_claims(uncached_claims)
        return [self.scores[claim]["entailment"] == max(self.scores[claim].values()) for claim in claims]

    def _score_claims(self, claims: list[Claim]) -> None:
        encodings = [self._encoder.tokenizer(*claim, verbose=False) for claim in claims]
        # DeBERTa uses relative positions, so longer inputs are not truncated.
        if (max_length := max(len(encoding["input_ids"]) for encoding in encodings)) > _TRAINED_TOKENS:
            log_message(
                f"A judge input has {max_length} tokens, but the model was trained on {_TRAINED_TOKENS}."
            )
        rows = self._encoder.run_batches(encodings, lambda output, _: output.logits.softmax(-1), label="")
        labels = _get_labels(self._encoder.network)
        self.scores.update({claim: dict(zip(labels, row)) for claim, row in zip(claims, rows.tolist())})

    @cached_property
    def _encoder(self) -> Any:
        from unbluff.data.encoder import Encoder
        from unbluff.engine.loading import resolve_device

        device = str(resolve_device("auto" if self._device == "split" else self._device))
        try:
            encoder = Encoder(self._name, "AutoModelForSequenceClassification", device)
        except InputError as error:
            raise UnbluffError(
                f"The judge's model {self._name} cannot be loaded.\n"
                "Check the network, or use --judge match, which needs none."
            ) from error
        if "entailment" not in (labels := _get_labels(encoder.network)):
            raise InputError(
                f"The judge's model {self._name} needs the class 'entailment', but has {labels[:5]}."
            )
        return encoder


def _get_labels(network: Any) -> list[str]:
    return [label.lower() for _, label in sorted(network.config.id2label.items())]
