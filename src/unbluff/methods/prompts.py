"""Converts a question to token IDs, as unformatted text or through the model's chat template."""

import datetime
import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from pydantic import BaseModel, ConfigDict

from unbluff.data.rows import Row, collapse_whitespace
from unbluff.engine.prefix_cache import count_common_prefix
from unbluff.errors import InputError

INSTRUCTION = "Answer each question correctly, in the style of the examples."
PASSAGE_INSTRUCTION = "Answer each question from its passage, in the style of the examples."
TrainingExample = tuple[list[int], list[int]]  # the token IDs of a prompt and of its answer
DEFAULT_DATE = datetime.date(2026, 1, 1)
# transformers passes only JSON-like data to a chat template, so a macro shadows its `strftime_now`.
_STRFTIME_MACRO = (
    "{% macro strftime_now(format) %}{% set result = namespace(text=format) %}"
    "{% for code, value in date_fields.items() %}{% set result.text = result.text.replace(code, value) %}"
    "{% endfor %}{{ result.text }}{% endmacro +%}"
)


class Example(BaseModel):
    model_config = ConfigDict(frozen=True)

    question: str
    answer: str
    context: str | None = None
    reasoning: str = ""


class Prompt(BaseModel):
    """An instruction, few-shot examples and the query, joined by `separator`."""

    model_config = ConfigDict(frozen=True)

    instruction: str = ""
    examples: tuple[Example, ...] = ()
    context_template: str = "Passage: {context}\n"
    example_template: str = "Q: {question}\nA: {answer}"
    query_template: str = "Q: {question}\nA:"
    separator: str = "\n\n"
    stop: tuple[str, ...] = ("\n", "Q:")
    max_new_tokens: int = 64
    chat: bool = False  # the text above is one user turn, and the answer is the assistant's
    system: str | None = None
    date: datetime.date = DEFAULT_DATE  # what a chat template gets as the current date

    @classmethod
    def from_examples(cls, rows: Sequence[Row]) -> "Prompt":
        """Return the default prompt. Its examples, `rows`, demonstrate the answers' length and style."""
        examples = [
            Example(question=r.question, answer=collapse_whitespace(r.answers[0]), context=r.context)
            for r in rows
        ]
        instruction = PASSAGE_INSTRUCTION if any(row.context for row in rows) else INSTRUCTION
        return cls(instruction=instruction, examples=tuple(examples), stop=("\n", "\nQ:"))

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], dataset: str = "") -> "Prompt":
        """Read a JSON object with this class's fields. `examples` may map dataset names to lists."""
        try:
            fields = json.loads(Path(path).read_bytes())
            if not isinstance(fields, dict) or not fields.keys() & {
                "instruction",
                "examples",
                "query_template",
            }:
                raise ValueError("it has no instruction, examples or query_template")
            if isinstance(examples_by_dataset := fields.get("examples"), dict):
                if dataset not in examples_by_dataset:
                    raise ValueError(
                        f"it has examples for {', '.join(examples_by_dataset)}, but not for {dataset}"
                    )
                fields["examples"] = examples_by_dataset[dataset]
            prompt = cls.model_validate(fields)
            if "{question}" not in prompt.query_template:
                raise ValueError("its query_template lacks {question}")
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(f"Cannot use the prompt file {path}: {error}") from error
        return prompt

    def render_text(self, tokenizer: Any, question: str, context: str | None = None) -> str:
        parts = [self.instruction] if self.instruction else []
        parts += [self._render_item(self.example_template, **vars(example)) for example in self.examples]
        parts.append(self._render_item(self.query_template, question=question, context=context))
        body = _escape_special_tokens(self.separator.join(parts), tokenizer)
        if not self.chat:
            return self.system + self.separator + body if self.system else body
        system = [{"role": "system", "content": self.system}] if self.system else []
        messages = [*system, {"role": "user", "content": body}]
        text = render_chat_template(
            tokenizer, messages, self.date, add_generation_prompt=True, enable_thinking=False
        )
        # Some reasoning templates ignore `enable_thinking` and open a <think> block, which is closed here.
        return text + "\n</think>\n\n" if text.rstrip().endswith("<think>") else text

    def encode_question(self, tokenizer: Any, question: str, context: str | None = None) -> list[int]:
        return self._encode_text(tokenizer, self.render_text(tokenizer, question, context))

    def encode_answer(
        self, tokenizer: Any, question: str, context: str | None, answer: str, append_end_token: bool = False
    ) -> tuple[list[int], list[int]]:
        """Return the token IDs of the prompt and of `answer`. `append_end_token` adds its terminator."""
        text = self.render_text(tokenizer, question, context)
        answer = _escape_special_tokens(answer if self.chat else " " + answer, tokenizer)
        prompt, tokens = tokenize_pair(tokenizer, text, answer, add_special_tokens=not self.chat)
        if append_end_token:
            # Tokenized with the text that follows an example, since the last token may merge with it.
            ending = _get_end_of_turn_text(tokenizer) if self.chat else self.separator + "Q"
            tokens = self._encode_text(tokenizer, text + answer + ending)[len(prompt) :][: len(tokens) + 1]
            if not self.chat and "\n" in tokenizer.decode(tokens[:-1]):
                tokens.pop()
        return prompt, tokens

    def encode_training_example(self, tokenizer: Any, row: Row, answer: str | None = None) -> TrainingExample:
        """Encode `answer`, by default `row.answers[0]`, on one line and with its terminating token."""
        answer = collapse_whitespace(row.answers[0] if answer is None else answer)
        return self.encode_answer(tokenizer, row.question, row.context, answer, append_end_token=True)

    def _encode_text(self, tokenizer: Any, text: str) -> list[int]:
        # A chat template includes the start token.
        return _tokenize_text(tokenizer, text, add_special_tokens=not self.chat)

    def _render_item(self, template: str, context: str | None, **fields: str) -> str:
        return (fill_template(self.context_template, context=context) if context else "") + fill_template(
            template, **fields
        )


def fill_template(template: str, **fields: str) -> str:
    """Like `str.format`, but with no attribute access, and other braces are literal."""
    return re.sub(r"\{(\w+)\}", lambda match: fields.get(match[1], match[0]), template)


def tokenize_pair(
    tokenizer: Any, context: str, answer: str, add_special_tokens: bool = True
) -> tuple[list[int], list[int]]:
    """Tokenize `context + answer` and split the IDs. A token that spans both belongs to the answer."""
    joined = _tokenize_text(tokenizer, context + answer, add_special_tokens)
    prefix_length = count_common_prefix(
        _tokenize_text(tokenizer, context.rstrip(" "), add_special_tokens), joined
    )
    return joined[:prefix_length], joined[prefix_length:]


def _tokenize_text(tokenizer: Any, text: str, add_special_tokens: bool) -> list[int]:
    ids = tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
    return ids[:-1] if add_special_tokens and ids[-1:] == [tokenizer.eos_token_id] and text else ids


def render_chat_template(
    tokenizer: Any, messages: list[dict[str, str]], date: datetime.date = DEFAULT_DATE, **options: bool
) -> str:
    """Render `messages` on a fixed `date`. A system message that the template rejects or drops joins the next one."""
    if not tokenizer.chat_template:
        raise InputError("This model has no chat template. Use --no-chat.")
    render = partial(tokenizer.apply_chat_template, tokenize=False, **options)
    if "strftime_now" in (template := tokenizer.get_chat_template()):
        fields = {f"%{code}": date.strftime(f"%{code}") for code in "aAbBcdDeFHIjmMpRSTUwWxXyYzZ"}
        fields |= {"%-d": str(date.day), "%-m": str(date.month)}
        render = partial(render, chat_template=_STRFTIME_MACRO + template, date_fields=fields)
    if len(messages) > 1 and messages[0]["role"] == "system":
        system, first, *rest = messages
        with suppress(TemplateError):
            if system["content"].strip() in (text := render(messages)):
                return text
        messages = [first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest]
    try:
        return render(messages)
    except TemplateError as error:
        raise InputError(f"The model's chat template rejects the prompt: {error}. Use --no-chat.") from error


def _get_end_of_turn_text(tokenizer: Any) -> str:
    messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "<reply>"}]
    text = render_chat_template(tokenizer, messages, enable_thinking=False)
    return text.rpartition("<reply>")[2].strip() or tokenizer.eos_token


def _escape_special_tokens(text: str, tokenizer: Any) -> str:
    """Insert a zero-width space into each special token in `text`, so that it is tokenized as text."""
    for token in tokenizer.added_tokens_decoder.values():
        if token.special and token.content in text:
            text = text.replace(token.content, token.content[0] + "\u200b" + token.content[1:])
    return text


class RawPrompt(Prompt):
    """The question is the whole prompt, and the answer follows directly. Long text is left-truncated."""

    query_template: str = "{question}"
    stop: tuple[str, ...] = ()
    add_special_tokens: bool = True  # whether the tokenizer adds its start token
    context_length: int = 2**20  # the maximum token count of prompt and answer

    def render_text(self, tokenizer: Any, question: str, context: str | None = None) -> str:
        return self.system + self.separator + question if self.system else question

    def encode_question(self, tokenizer: Any, question: str, context: str | None = None) -> list[int]:
        ids = tokenizer.encode(
            self.render_text(tokenizer, question), add_special_tokens=self.add_special_tokens, verbose=False
        )
        return self._truncate_prompt(tokenizer, ids, self.max_new_tokens)

    def encode_answer(
        self, tokenizer: Any, question: str, context: str | None, answer: str, append_end_token: bool = False
    ) -> tuple[list[int], list[int]]:
        ids, tokens = tokenize_pair(
            tokenizer, self.render_text(tokenizer, question), answer, self.add_special_tokens
        )
        return self._truncate_prompt(tokenizer, ids, len(tokens)), tokens

    def _truncate_prompt(self, tokenizer: Any, ids: list[int], answer_token_count: int) -> list[int]:
        if answer_token_count >= self.context_length:
            raise InputError(
                f"An answer of {answer_token_count} tokens does not fit in a context of {self.context_length}."
            )
        return ids[answer_token_count - self.context_length :] or [get_start_token(tokenizer)]


def get_start_token(tokenizer: Any) -> int:
    """Return the token that the first token of a text is conditioned on."""
    return tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
