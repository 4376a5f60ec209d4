"""The commands that run or train a method without a guard: `generate`, `induce` and `export`."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import unbluff
from unbluff.cli.options import add_options, pop_dataclass
from unbluff.cli.printing import replace_control_characters

type TextGenerator = Callable[
    [Callable[[int, str], None] | None], list[str]
]  # takes a callback for partial text


@add_options("api/generate.py:generate", exclude=["prompts"])
def generate_text(
    prompt: Annotated[str, Argument(metavar="PROMPT")],
    method: Annotated[list[str] | None, Option(metavar="SPEC", help="Repeat it to compare methods.")] = None,
    *,
    plugin: list[Path] | None = None,
    as_json: bool = False,
    **options: Any,
) -> None:
    """Stream free text under a method, or under several side by side."""
    from unbluff.api.generate import TextGeneration
    from unbluff.api.pipelines import PipelineLoader
    from unbluff.engine import load_model

    generation = pop_dataclass(TextGeneration, options, prompts=[prompt])
    default_name = "guard" if options["guard"] else "base"
    specs: list[str | None] = [*dict.fromkeys(method or [])] or [None]
    loaders = {spec or default_name: PipelineLoader(method=spec, **options) for spec in specs}
    shared_model = None
    if len(loaders) > 1:
        shared_model = load_model(options["model"], device=options["device"], dtype=options["dtype"])
    pipelines = {name: loader.load_pipeline(shared_model) for name, loader in loaders.items()}
    generators: dict[str, TextGenerator] = {
        name: partial(generation.generate_texts, pipeline, options["chat"])
        for name, pipeline in pipelines.items()
    }
    if as_json:
        for name, pipeline in pipelines.items():
            strength = {"strength": pipeline.steering.strength} if pipeline.steering else {}
            print(json.dumps({"method": name, "text": generators[name](None)[0]} | strength))
    elif len(generators) > 1:
        _stream_side_by_side(generators)
    else:
        _stream_text(*generators.values())


def _stream_text(generator: TextGenerator) -> None:
    printed_length = 0

    def print_new_text(_: int, text: str) -> None:
        nonlocal printed_length
        print(replace_control_characters(text[printed_length:]), end="", flush=True)
        printed_length = max(printed_length, len(text))

    print_new_text(0, generator(print_new_text)[0] + "\n")


def _stream_side_by_side(generators: dict[str, TextGenerator]) -> None:
    from rich.console import Console
    from rich.live import Live
    from rich.table import Table
    from rich.text import Text

    texts = dict.fromkeys(generators, "")

    def build_table() -> Table:
        table = Table(expand=True)
        for name in texts:
            table.add_column(Text(replace_control_characters(name)), ratio=1, overflow="fold")
        table.add_row(*(Text(replace_control_characters(text.strip())) for text in texts.values()))
        return table

    console = Console()
    with Live(get_renderable=build_table, console=console, transient=True):
        for name, generator in generators.items():
            (texts[name],) = generator(lambda _, text, name=name: texts.update({name: text}))  # type: ignore[misc]
    console.print(build_table())


@add_options("api/induce.py:induce")
def train_adapter(*, as_json: bool = False, **options: Any) -> None:
    """Train ICD's weak model, a LoRA adapter that gives wrong answers."""
    metadata = unbluff.induce(**options)
    losses = ", ".join(f"{loss:.2f}" for loss in metadata.losses)
    summary = (
        f"Trained on {metadata.examples:,} wrong answers. Loss by epoch: {losses}\n"
        f"Use it with --method 'icd(adapter={json.dumps(str(options['out']))})'"
    )
    print(metadata.model_dump_json() if as_json else summary)


@add_options("api/export.py:export")
def export_model(*, plugin: list[Path] | None = None, as_json: bool = False, **options: Any) -> None:
    """Write a standard checkpoint that includes a method, and verify it by reloading it."""
    metadata = unbluff.export(**options)
    summary = (
        f"Exported a {metadata.family} model with {metadata.blocks} blocks in {metadata.dtype} to "
        f"{options['out']}\n"
        f"After reloading, its logits differ by {metadata.difference:.1e} of their standard deviation."
    )
    if metadata.steered:
        summary += "\nIts steering also acts on the prompt, so score it with `unbluff eval --model`."
    print(metadata.model_dump_json() if as_json else summary)
