"""Detect documents and questions that English-only models cannot read."""

from collections.abc import Sequence

from unbluff.documents.extra import import_extra

MULTILINGUAL_EMBEDDER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_MIN_LOG_ODDS = 12  # of another language against English; short English texts rarely exceed it
_MAX_FOREIGN_FRACTION = 0.2
_MAX_SAMPLE_COUNT, _MAX_CHARACTERS = 500, 1000
_ENGLISH_LABELS = (
    "en",
    "pcm",
    "zxx",
)  # Nigerian Pidgin resembles informal English, and zxx is code or numbers


def is_foreign_text(text: str) -> bool:
    """Return whether `text` is clearly not English. Names, codes and most single words count as English."""
    scores = dict(import_extra("py3langid").rank(text[:_MAX_CHARACTERS].lower()))
    return max(scores.values()) - max(scores[label] for label in _ENGLISH_LABELS) > _MIN_LOG_ODDS


def is_english_corpus(texts: Sequence[str]) -> bool:
    """Return whether at most a fifth of an evenly spaced sample of `texts` is in another language."""
    sample = texts[:: len(texts) // _MAX_SAMPLE_COUNT + 1]
    return sum(map(is_foreign_text, sample)) <= _MAX_FOREIGN_FRACTION * len(sample)
