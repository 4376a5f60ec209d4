"""The engine's requests, results and tasks."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Request:
    """Score `continuation_token_ids` after `prompt`, and then generate up to `max_tokens` more."""

    prompt: Sequence[int]
    continuation_token_ids: Sequence[int] = ()
    max_tokens: int = 0
    stop: tuple[str, ...] = ()  # leading whitespace never counts as a stop
    skip_reasoning: bool = False  # the result covers only the tokens after a block such as <think>...</think>
    # Applies to the first stream, from the prompt's last token on: (layers, heads, head_dim) or (layers, width).
    steering_vector: Tensor | None = None
    steer_prompt: bool = False  # steer every token of the prompt too
    weak_prompt: Sequence[int] | None = None  # the second stream's prompt, where it differs
    exits: tuple[int, ...] = ()  # return the residual stream after this many blocks, before the final norm
    return_heads: bool = False  # return every head's output
    pooled_positions: range | None = None  # return the mean attention values of these prompt positions
    first_rank: int = 0  # 1 starts with the second most likely token
    temperature: float = 0.0
    seed: int = 0
    # Extra rows in a small step are almost free. Neither use of them changes a result.
    speculate: bool = False  # verify draft tokens, in case the text copies from the prompt
    speculative_requests: Sequence["Request"] = ()  # start these now, in case the task yields them next
    on_text: Callable[[str], None] | None = None  # called with the text so far, after each new token


@dataclass(frozen=True, eq=False)
class Result:
    """Row i of each tensor belongs to the position that predicted `tokens[i]`."""

    tokens: list[int]  # the continuation and the generated tokens, stop tokens included
    length: int  # how many of them make up `text`
    text: str
    stopped: bool  # by an end token or a stop string, not by `max_tokens`
    scores: Tensor  # (tokens,) log-probabilities, or the rule's unnormalised scores
    entropies: Tensor  # (tokens,)
    margins: Tensor  # (tokens,) the token's score minus that of the best other token
    exits: Tensor | None  # (tokens, exits, width)
    heads: Tensor | None  # (tokens, layers, heads, head_dim)
    pooled_values: Tensor | None  # (3, kv_heads, head_dim), at 1/4, 1/2 and 3/4 of the depth


# Work of several rounds is a generator: it yields requests, is sent their results, and returns its outcome.
# So the same code runs alone, in bulk, or in a server's running batch.
type Task[T] = Generator[Sequence[Request], list[Result], T]


def create_request_task(request: Request) -> Task[Result]:
    (result,) = yield [request]
    return result
