"""Reads a function's parameters from its source file, because importing it would import torch."""

import ast
import re
from collections.abc import Collection, Iterator
from inspect import Parameter
from pathlib import Path
from typing import Any, Literal

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# The command-line type of each annotation. Of a union, the last member that is not None applies.
_OPTION_TYPES = {
    **{cls.__name__: cls for cls in (str, int, float, bool)},
    **dict.fromkeys(("Data", "ModelSource", "Columns"), str),
    **dict.fromkeys(("Sequence[str]", "list[ModelSource]"), list[str]),
    "PathLike": Path,
}
_DOCSTRING_ENTRY = re.compile(r"^ {4}(\w+): (.+(?:\n {8}.+)*)", re.MULTILINE)  # under Args or Attributes


def read_parameters(target: str, excluded_names: Collection[str]) -> Iterator[tuple[Parameter, str]]:
    """Yield each parameter of `target` with its command-line type, and its description in the docstring.

    `target` is a function or a dataclass, such as "api/fit.py:fit". Its defaults cannot reference any name.
    """
    file_name, target_name = target.split(":")
    module = ast.parse((_PACKAGE_DIRECTORY / file_name).read_bytes())
    definition: Any = next(node for node in module.body if getattr(node, "name", None) == target_name)
    descriptions = dict(_DOCSTRING_ENTRY.findall(ast.get_docstring(definition) or ""))
    for name, annotation, default_node in _list_declarations(definition):
        if name not in excluded_names:
            default = Parameter.empty if default_node is None else eval(ast.unparse(default_node), {})
            option_type = _get_option_type(annotation)
            parameter = Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=option_type)
            yield parameter, " ".join(descriptions.get(name, "").split())


def _list_declarations(definition: ast.FunctionDef | ast.ClassDef) -> list[tuple[str, Any, ast.expr | None]]:
    """Return the name, the annotation and the default of each parameter or field."""
    if isinstance(definition, ast.ClassDef):
        fields = [node for node in definition.body if isinstance(node, ast.AnnAssign)]
        return [(ast.unparse(field.target), field.annotation, field.value) for field in fields]
    arguments = definition.args
    required_count = len(arguments.args) - len(arguments.defaults)
    defaults = [*[None] * required_count, *arguments.defaults, *arguments.kw_defaults]
    return [
        (argument.arg, argument.annotation, default)
        for argument, default in zip(arguments.args + arguments.kwonlyargs, defaults, strict=True)
    ]


def _get_option_type(annotation: ast.expr) -> Any:
    match annotation:
        case ast.BinOp(left, _, ast.Constant(None)):
            return _get_option_type(left) | None
        case ast.BinOp(_, _, right):
            return _get_option_type(right)
        case ast.Subscript(ast.Name("Literal"), values):
            return Literal[ast.literal_eval(values)]
    return _OPTION_TYPES[ast.unparse(annotation)]
