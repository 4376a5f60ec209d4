"""The metadata of an export, and the model card that is generated from it."""

import json
from pathlib import Path

from pydantic import BaseModel

from unbluff.jobs.ownership import EXPORT


class ExportMetadata(BaseModel):
    source: str  # a hub id, or the name of a directory
    on_hub: bool
    revision: str | None
    fingerprint: str
    method: str  # with every option
    insertions: dict[int, float]  # PLI's positions and ratios
    steered: bool
    fitted_on: str | None
    merged_adapter: bool = False  # whether the source had a peft adapter, which is now part of the weights
    blocks: int
    source_family: str
    family: str
    dtype: str
    difference: float = 0.0  # RMS of the reloaded minus the original logits, over their standard deviation
    files: list[str] = []


def write_card(directory: Path, metadata: ExportMetadata) -> None:
    (directory / "README.md").write_text(_format_card(metadata), encoding="utf-8")
    paths = filter(Path.is_file, directory.rglob("*"))
    metadata.files = sorted([EXPORT.record_name, *(path.relative_to(directory).as_posix() for path in paths)])
    (directory / EXPORT.record_name).write_text(metadata.model_dump_json(indent=2), encoding="utf-8")


def _format_card(metadata: ExportMetadata) -> str:
    inserted = ", ".join(
        f"after block {index} (ratio {ratio:.4f})" for index, ratio in metadata.insertions.items()
    )
    recipe = {
        "Source": f"`{metadata.source}`" + (f", revision `{metadata.revision}`" if metadata.revision else ""),
        "Source fingerprint": f"`{metadata.fingerprint}`",
        "Source's adapter": metadata.merged_adapter and "merged into the weights",
        "Method": f"`{metadata.method}`",
        "Inserted blocks": inserted,
        "Steering fitted on": metadata.fitted_on,
        "Result": f"{metadata.family}, {metadata.blocks} blocks, {metadata.dtype}",
    }
    notes = [
        f"The checkpoint was reloaded with stock transformers. Its logits differed from those of the edited "
        f"model by {metadata.difference:.1e} of their standard deviation.",
        metadata.steered
        and "The steering vectors are biases of the attention output projections. They act on every token, the "
        "prompt's included, whereas live steering starts at the prompt's last token. So this is not the "
        "model that a guard runs, and no score or error bound of the live method applies to it.",
        metadata.family != metadata.source_family
        and f"The source is a {metadata.source_family} model. It is written as {metadata.family}, which computes "
        "the same and can load those biases.",
        "This model does not abstain, and no score is claimed for it. To measure it:",
    ]
    lines = [
        "---",
        "library_name: transformers",
        "pipeline_tag: text-generation",
        *([f"base_model: {json.dumps(metadata.source)}"] if metadata.on_hub else []),
        "tags: [unbluff]",
        "---\n",
        f"# {metadata.source}, edited with unbluff\n",
        "A standard checkpoint that needs no custom code. The source model's licence applies to it.\n",
        "| Recipe | |\n|---|---|",
        *(f"| {name} | {value} |" for name, value in recipe.items() if value),
        *(f"\n{note}" for note in notes if note),
        "\n```sh\nunbluff eval truthfulqa-mc --model THIS_DIRECTORY --method base\n```\n",
    ]
    return "\n".join(lines)
