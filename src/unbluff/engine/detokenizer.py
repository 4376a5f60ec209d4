"""The text of a running request: decoding, stop strings, and reasoning that precedes the answer."""

import re
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

_REASONING_TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<reasoning>": "</reasoning>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "<|channel>": "<channel|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|begin_of_thought|>": "<|end_of_thought|>",
}
_TAG_ENDINGS = frozenset(tag[-1] for pair in _REASONING_TAGS.items() for tag in pair)


class Detokenizer:
    """Decodes tokens as the continuation of a prompt. One instance serves all requests to a model."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # SentencePiece drops the space at the start of a text, so tokens are decoded after an anchor.
        self._anchor = tokenizer.encode("a", add_special_tokens=False)
        self._anchor_length = len(tokenizer.decode(self._anchor))
        self.decode_token = cache(lambda token: self.decode_tokens([token], skip_special_tokens=False))

    def decode_tokens(self, tokens: Sequence[int], skip_special_tokens: bool = True) -> str:
        text = self._tokenizer.decode(
            [*self._anchor, *tokens],
            skip_special_tokens=skip_special_tokens,
            clean_up_tokenization_spaces=False,
        )
        return text[self._anchor_length :]


class OutputText:
    """Tracks one request's text. It decodes only after a token that could complete a stop string or a tag."""

    def __init__(self, detokenizer: Detokenizer, stop: tuple[str, ...], skip_reasoning: bool) -> None:
        self._detokenizer, self._skip_reasoning = detokenizer, skip_reasoning
        self._stop_pattern, self._triggers = _compile_stop_strings(stop, skip_reasoning)
        self._closing_tag: str | None = None  # set while the model reasons
        self._prefix = ""  # text that shares a token with the closing tag
        self.answer_start = 0  # the index of the first token after any reasoning

    @property
    def is_reasoning(self) -> bool:
        return self._closing_tag is not None

    def check_stop(self, tokens: list[int]) -> bool:
        """Whether the text now contains a stop string. Call it after each new token."""
        if not self._triggers or self._triggers.isdisjoint(self._detokenizer.decode_token(tokens[-1])):
            return False
        if self._skip_reasoning:
            self._track_reasoning(tokens)
        return self._stop_pattern is not None and self._find_stop(self._decode_answer(tokens)) is not None

    def get_answer(self, tokens: list[int]) -> tuple[str, int]:
        """The text before any stop string, and the number of tokens from `answer_start` on that make it up."""
        text, end = self._decode_answer(tokens), len(tokens)
        if (stop_index := self._find_stop(text)) is not None:
            text = text[:stop_index]
            while end > self.answer_start and self._decode_answer(tokens[: end - 1]).startswith(
                text.rstrip()
            ):
                end -= 1
        return text, 0 if self.is_reasoning else end - self.answer_start

    def _decode_answer(self, tokens: list[int]) -> str:
        if self.is_reasoning:
            return ""
        return self._prefix + self._detokenizer.decode_tokens(tokens[self.answer_start :])

    def _find_stop(self, text: str) -> int | None:
        for match in self._stop_pattern.finditer(text) if self._stop_pattern else ():
            if text[: match.end()].strip():  # leading whitespace is not a stop
                return match.start()
        return None

    def _track_reasoning(self, tokens: list[int]) -> None:
        text = self._detokenizer.decode_tokens(tokens[self.answer_start :], skip_special_tokens=False)
        closing_tags = (closing for opening, closing in _REASONING_TAGS.items() if opening in text)
        self._closing_tag = self._closing_tag or next(closing_tags, None)
        if self._closing_tag and self._closing_tag in text:
            self._prefix = text.partition(self._closing_tag)[2]
            self._closing_tag, self.answer_start = None, len(tokens)


@lru_cache(maxsize=256)
def _compile_stop_strings(
    stop: tuple[str, ...], skip_reasoning: bool
) -> tuple[re.Pattern[str] | None, frozenset[str]]:
    """A pattern for the stop strings, and the characters after which the text must be checked.

    A stop string that starts with a letter or digit matches only at the start of a word: "Q:" is not in "FAQ:".
    """
    stop = tuple(sorted(filter(None, stop), key=len, reverse=True))
    patterns = [rf"(?<![^\W_]){re.escape(text)}" if text[0].isalnum() else re.escape(text) for text in stop]
    triggers = {text[-1] for text in stop} | (_TAG_ENDINGS if skip_reasoning else set())
    if not "".join(triggers).isascii():
        triggers.add("\ufffd")  # a token that holds part of a character
    return re.compile("|".join(patterns)) if stop else None, frozenset(triggers)
