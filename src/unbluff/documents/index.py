"""Hybrid retrieval with BM25 and embeddings. An index holds no model weights."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from pydantic import BaseModel
from scipy.sparse import csc_array

from unbluff.documents import embedding
from unbluff.documents.extra import import_extra
from unbluff.documents.passages import Documents, Passage
from unbluff.documents.tokenization import TOKENIZER_VERSION, tokenize_texts
from unbluff.errors import InputError
from unbluff.jobs.executor import Executor, hash_values

_COSINE_WEIGHT = 10  # the BM25 score that equals a cosine of 1
_SPARSE_ARRAYS = ("data", "indices", "indptr")
type PassageFields = tuple[Literal["content", "heading", "text"], ...]


class Hit(NamedTuple):
    passage_index: int
    passage: Passage
    features: dict[str, float]


class _Catalog(BaseModel):
    """The JSON state of an index."""

    passages: list[Passage]
    embedder: str | None
    embedded_fields: PassageFields
    vocabulary: dict[str, int]
    tokenizer_version: int = 1


@dataclass(frozen=True, eq=False, repr=False)
class Index:
    passages: list[Passage]
    embedder: str | None
    embedded_fields: PassageFields  # the attributes of a passage that have an embedding each
    vocabulary: dict[str, int]
    weights: csc_array  # (passages, terms): each term's contribution to a passage's BM25 score
    vectors: np.ndarray  # (passages, embedded fields, width)
    tokenizer_version: int = TOKENIZER_VERSION

    @classmethod
    def from_documents(
        cls,
        documents: Documents,
        embedder: str = "auto",
        previous: "Index | None" = None,
        executor: Executor | None = None,
        embedded_fields: PassageFields = ("content",),
    ) -> Self:
        """`embedder` is a model, `none` or `auto`. Embeddings that `previous` has are reused."""
        passages, name = documents.passages, _resolve_embedder(embedder)
        # A selector that was fitted on `previous` expects BM25 scores of the same terms.
        tokenizer_version = previous.tokenizer_version if previous else TOKENIZER_VERSION
        terms = tokenize_texts([passage.content for passage in passages], tokenizer_version)
        if not any(terms):
            raise InputError("The documents have no words to search by.")
        bm25 = import_extra("bm25s").BM25()
        bm25.index(terms, show_progress=False, create_empty_token=False)
        shape = len(passages), len(bm25.vocab_dict)
        weights = csc_array(tuple(bm25.scores[key] for key in _SPARSE_ARRAYS), shape=shape)
        vectors = np.zeros((len(passages), 1, 0), np.float32)
        if name:
            cache = previous._get_vectors_by_text() if previous and previous.embedder == name else {}
            texts = [getattr(passage, field) for passage in passages for field in embedded_fields]
            new_texts = [text for text in dict.fromkeys(texts) if text not in cache]
            new_vectors = (executor or Executor()).compute_tensor(
                lambda: torch.from_numpy(embedding.embed_texts(name, new_texts)), (name, new_texts)
            )
            cache |= zip(new_texts, new_vectors.numpy())
            vectors = np.array([cache[text] for text in texts]).reshape(
                len(passages), len(embedded_fields), -1
            )
        return cls(passages, name, embedded_fields, bm25.vocab_dict, weights, vectors, tokenizer_version)

    @classmethod
    def from_state(cls, catalog: Any, tensors: Mapping[str, torch.Tensor]) -> Self:
        """Also loads the embedder, and verifies that it still produces the stored vectors."""
        fields = _Catalog.model_validate(catalog)
        shape = len(fields.passages), len(fields.vocabulary)
        weights = csc_array(tuple(tensors[key].numpy() for key in _SPARSE_ARRAYS), shape=shape)
        weights.check_format(full_check=True)
        index = cls(**dict(fields), weights=weights, vectors=tensors["vectors"].numpy())
        cosine = index.score_passages(getattr(index.passages[0], index.embedded_fields[0]))[2][0, 0]
        if index.embedder and cosine < 0.999:
            raise InputError(
                f"{index.embedder} has changed since the documents were indexed. Fit the guard again."
            )
        return index

    def get_state(self) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
        arrays = {key: getattr(self.weights, key) for key in _SPARSE_ARRAYS} | {"vectors": self.vectors}
        tensors = {key: torch.from_numpy(np.ascontiguousarray(array)) for key, array in arrays.items()}
        return _Catalog.model_validate(self, from_attributes=True).model_dump(mode="json"), tensors

    def with_documents(self, documents: Documents, executor: Executor) -> Self:
        return self.from_documents(documents, self.embedder or "none", self, executor, self.embedded_fields)

    def score_passages(self, question: str) -> tuple[np.ndarray, float, np.ndarray]:
        """Return BM25 scores (passages,), the sum of the question's IDFs, and cosines (passages, embedded fields)."""
        terms = set(tokenize_texts([question], self.tokenizer_version)[0])
        columns = self.weights[:, sorted(self.vocabulary[term] for term in terms if term in self.vocabulary)]
        # A term that no passage has gets the highest IDF, since it indicates a question that they do not cover.
        counts = np.pad(np.diff(columns.indptr), (0, len(terms) - columns.shape[1]))
        idf_sum = float(np.log((len(self.passages) + 1) / (counts + 0.5)).sum())
        vector = (
            embedding.embed_question(self.embedder, question) if self.embedder else np.zeros(0, np.float32)
        )
        return columns.sum(1), max(idf_sum, 1.0), np.einsum("pfw,w->pf", self.vectors, vector)

    def search_passages(self, question: str, count: int, excluded: Collection[int] = ()) -> list[Hit]:
        """Return the top `count` passages whose indices are not in `excluded`, in descending score."""
        bm25, idf_sum, cosines = self.score_passages(question)
        scores = bm25 + _COSINE_WEIGHT * cosines[:, 0]
        indices = np.delete(np.arange(len(scores)), list(excluded))
        min_score = np.sort(scores[indices])[-count - 1 :][
            0
        ]  # much faster than a stable argsort of all scores
        indices = indices[scores[indices] >= min_score]
        top_indices = indices[np.argsort(-scores[indices], kind="stable")[: count + 1]]
        hits = []
        for rank, index in enumerate(top_indices[:count].tolist()):
            other_score = scores[top_indices[top_indices != index][:1]].sum()
            features = {
                "is_lower_ranked_passage": rank > 0,
                "log_bm25": np.log1p(bm25[index]),
                "normalized_bm25": bm25[index] / idf_sum,
                "passage_cosine": cosines[index, 0],
                "retrieval_margin": (scores[index] - other_score)
                / (abs(scores[index]) + abs(other_score) + 1),
            }
            hits.append(Hit(index, self.passages[index], features))
        return hits

    @cached_property
    def cache_key(self) -> str:
        return hash_values(self.embedder, self.embedded_fields, self.tokenizer_version, self.passages)

    def get_summary(self) -> dict[str, object]:
        file_count = len({passage.file for passage in self.passages})
        return {"files": file_count, "passages": len(self.passages), "embedder": self.embedder}

    def _get_vectors_by_text(self) -> dict[str, np.ndarray]:
        texts = (getattr(passage, field) for passage in self.passages for field in self.embedded_fields)
        return dict(zip(texts, self.vectors.reshape(-1, self.vectors.shape[-1])))


def _resolve_embedder(embedder: str) -> str | None:
    if embedder in ("auto", "none"):
        return embedding.DEFAULT_EMBEDDER if embedder == "auto" else None
    return str(Path(embedder).resolve()) if Path(embedder).is_dir() else embedder
