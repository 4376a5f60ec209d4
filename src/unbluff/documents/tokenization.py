"""Search terms for BM25."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import pairwise

from unbluff.documents.extra import import_extra

TOKENIZER_VERSION = 2
_UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_TOKEN = re.compile(rf"([{_UNSPACED}]++)|([^\W{_UNSPACED}]++(?:(?:-|(?<=\d)\.(?=\d))[^\W{_UNSPACED}]++)*+)")
_PART = re.compile(r"\d++(?:\.\d++)*+|[^\W\d_]++")


def tokenize_texts(texts: Sequence[str], version: int = TOKENIZER_VERSION) -> list[list[str]]:
    """Return the stemmed terms of each text. An index must be searched with the `version` that built it."""
    stemmer = import_extra("snowballstemmer").stemmer(
        "english"
    )  # one per call, because it is not thread-safe
    if version == 1:
        options = {"token_pattern": r"\w+", "stopwords": "en", "return_ids": False, "show_progress": False}
        return import_extra("bm25s").tokenize(list(texts), stemmer=stemmer, **options)
    stop_words = set(import_extra("bm25s.stopwords").STOPWORDS_EN_PLUS)
    term_lists = [[term for term in _extract_terms(text) if term not in stop_words] for text in texts]
    terms = list({term for term_list in term_lists for term in term_list})
    stems = dict(zip(terms, stemmer.stemWords(terms)))
    return [[stems[term] for term in term_list] for term_list in term_lists]


def _extract_terms(text: str) -> Iterator[str]:
    """Yield words, and the character unigrams and bigrams of scripts that do not separate words.

    A version such as 3.2.1 is one term. VX-110 and VX110 both yield vx, 110 and vx110. Camel case is split too.
    """
    text = re.sub(r"(?<=\d)(?=[⁰¹²³⁴-⁹⁻])", " ", text)  # NFKC would turn 10³ into 103
    text = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", "_", text)
    for characters, word in _TOKEN.findall(unicodedata.normalize("NFKC", text).casefold()):
        yield from characters
        yield from map("".join, pairwise(characters))
        yield from (parts := _PART.findall(word))
        if len(parts) > 1 and not all(part[0].isdigit() for part in parts):
            yield "".join(parts)
