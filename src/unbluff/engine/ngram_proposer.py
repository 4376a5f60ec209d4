"""Prompt-lookup speculative decoding. The model verifies each draft token, so greedy output is unchanged."""

from collections.abc import Sequence


def propose_draft_tokens(prompt: Sequence[int], generated: Sequence[int], max_count: int) -> list[int]:
    """The tokens after the longest earlier match of a suffix of `generated`: as many as the match has."""
    text = [*prompt, *generated]
    longest, draft_start = 0, 0
    for end in (index for index, token in enumerate(text[:-1]) if token == text[-1]):
        max_length, length = min(max_count, len(generated), end + 1), 0
        while length < max_length and text[end - length] == text[-1 - length]:
            length += 1
        if length >= longest:
            longest, draft_start = length, end + 1
    return text[draft_start : draft_start + longest]
