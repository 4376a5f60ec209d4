"""Parses and formats method specs: `base`, or for example `pli(at=[8,24,28], blend=lerp)+dola`."""

import json
import re
from collections import deque
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import Any

from pydantic import ValidationError

from unbluff.errors import InputError
from unbluff.methods.base import METHODS, Contrast, Edit, Method, Steering

_TOKEN = re.compile(r""""(?:[^"\\]|\\.)*"|'[^']*'|[-\d.]+e\+\d+|[^\s()\[\],=+"']+|\S""")
_PUNCTUATION = set("()[],=+\"'")
_CONFLICT_REASONS = {
    Edit: "both change the layers, and positions refer to the original model",
    Steering: "both steer the same heads, and each is fitted on the unsteered model",
    Contrast: "each replaces the next-token scores",
}


def parse_spec(spec: str) -> tuple[Method, ...]:
    """Return the methods of `spec` in order of application: edit, steering, contrast."""
    tokens = deque(_TOKEN.findall(spec))
    try:
        calls = [_parse_call(tokens)]
        while tokens:
            _expect_token(tokens, "+")
            calls.append(_parse_call(tokens))
        if calls == [("base", {})]:
            return ()
        return _sort_methods([_create_method(name, options) for name, options in calls])
    except (InputError, json.JSONDecodeError) as error:
        raise InputError(f"In the method {spec!r}: {error}") from None


def format_spec(methods: Sequence[Method], include_defaults: bool = False) -> str:
    """Return a spec that parses to `methods`. With `include_defaults`, it survives a change of defaults."""
    return "+".join(_format_method(method, include_defaults) for method in methods) or "base"


def _format_method(method: Method, include_defaults: bool) -> str:
    options = method.model_dump(mode="json", exclude_defaults=not include_defaults)
    arguments = ", ".join(f"{key}={_format_value(value)}" for key, value in options.items())
    return f"{method.name}({arguments})" if arguments else method.name


def _parse_call(tokens: deque[str]) -> tuple[str, dict[str, Any]]:
    name, options = _parse_word(tokens).lower(), dict[str, Any]()
    if _accept_token(tokens, "("):
        while not _accept_token(tokens, ")"):
            if options:
                _expect_token(tokens, ",")
            key = _parse_word(tokens)
            if key in options:
                raise InputError(f"{key} is given twice.")
            _expect_token(tokens, "=")
            options[key] = _parse_list(tokens) if _accept_token(tokens, "[") else _parse_value(tokens)
    return name, options


def _parse_list(tokens: deque[str]) -> list[Any]:
    values: list[Any] = []
    while not _accept_token(tokens, "]"):
        if values:
            _expect_token(tokens, ",")
        values.append(_parse_value(tokens))
    return values


def _parse_value(tokens: deque[str]) -> str | None:
    """Return the value as text. Pydantic converts it to the option's type."""
    word = _parse_word(tokens)
    if word[0] in "\"'":
        return json.loads(word) if word[0] == '"' else word[1:-1]
    return None if word == "null" else word


def _format_value(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_format_value, value))}]"
    is_unquoted = isinstance(value, str) and value != "null" and re.fullmatch(r"[\w./-]+", value)
    return value if is_unquoted else json.dumps(value)


def _parse_word(tokens: deque[str]) -> str:
    if not tokens or tokens[0] in _PUNCTUATION:
        raise InputError(f"expected a name or a value, found {_describe_next_token(tokens)}.")
    return tokens.popleft()


def _accept_token(tokens: deque[str], expected: str) -> bool:
    return bool(tokens and tokens[0] == expected and tokens.popleft())


def _expect_token(tokens: deque[str], expected: str) -> None:
    if not _accept_token(tokens, expected):
        raise InputError(f"expected {expected!r}, found {_describe_next_token(tokens)}.")


def _describe_next_token(tokens: deque[str]) -> str:
    return repr(tokens[0]) if tokens else "the end"


def _create_method(name: str, options: dict[str, Any]) -> Method:
    if name == "base":
        raise InputError("base is the unmodified model, so it takes no options and cannot be combined.")
    if name not in METHODS:
        raise InputError(_format_unknown_name_message("method", name, ["base", *METHODS]))
    for key in options.keys() - METHODS[name].model_fields.keys():
        raise InputError(_format_unknown_name_message(f"option of {name}", key, METHODS[name].model_fields))
    try:
        return METHODS[name](**options)
    except ValidationError as error:
        details = error.errors()[0]
        message = details["msg"].removeprefix("Value error, ")
        if (key := str(details["loc"][0]) if details["loc"] else "") in options:
            message = f"{message.rstrip('.')}, got {_format_value(options[key])}."
        raise InputError(f"{name} {key}".rstrip() + f": {message}") from None


def _format_unknown_name_message(kind: str, name: str, known_names: Iterable[str]) -> str:
    close_matches = get_close_matches(name, list(known_names), 1)
    hint = f" Did you mean {close_matches[0]}?" if close_matches else ""
    return f"Unknown {kind}: {name}.{hint} Choose from: {', '.join(known_names)}."


def _sort_methods(methods: list[Method]) -> tuple[Method, ...]:
    ordered = []
    for kind, reason in _CONFLICT_REASONS.items():
        of_kind = [method for method in methods if isinstance(method, kind)]
        if len(of_kind) > 1:
            raise InputError(f"{of_kind[0].name} and {of_kind[1].name} cannot be combined: {reason}.")
        ordered += of_kind
    if len(ordered) < len(methods):
        raise InputError("a method must be a subclass of Edit, Steering or Contrast.")
    return tuple(ordered)
