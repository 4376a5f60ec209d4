"""Trains ICD's weak model: a LoRA adapter fine-tuned on wrong answers."""

import random
from collections.abc import Iterator, Sequence
from itertools import batched
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from pydantic import BaseModel, Field, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers.pytorch_utils import Conv1D

from unbluff.data.rows import Row
from unbluff.engine import Model, view
from unbluff.errors import InputError, UnbluffError
from unbluff.jobs.progress import track_progress
from unbluff.methods import lora
from unbluff.methods.prompts import Prompt, TrainingExample

_MICRO_BATCH_TOKENS = 1024  # per backward pass, including padding; bounds memory
_IGNORE_INDEX = -100


class AdapterTrainingConfig(BaseModel):
    rank: PositiveInt = 8
    rate: float = Field(5e-4, gt=0, le=1, allow_inf_nan=False)  # the initial learning rate
    epochs: PositiveInt = 5
    batch: PositiveInt = 16
    seed: int = Field(0, ge=-(2**63), lt=2**64)  # the range of `torch.manual_seed`


class AdapterMetadata(BaseModel):
    """An adapter's base model, training configuration and losses."""

    model: str
    fingerprint: str
    training: AdapterTrainingConfig
    examples: int
    losses: list[float]  # per answer token, for each epoch


def import_peft() -> Any:
    try:
        import peft
    except ImportError:
        raise UnbluffError("Training an adapter needs peft: pip install '.[induce]'") from None
    return peft


def train_adapter(
    model: Model, prompt: Prompt, rows: Sequence[Row], config: AdapterTrainingConfig, output_directory: Path
) -> AdapterMetadata:
    """Write the adapter to `output_directory`. `model` must be unpacked, and is not modified."""
    examples = [
        prompt.encode_training_example(model.tokenizer, row, wrong) for row in rows for wrong in row.wrong
    ]
    examples = [example for example in examples if sum(map(len, example)) <= model.context_limit]
    if not examples:
        raise InputError(
            f"No question with a wrong answer fits into the context of {model.context_limit} tokens."
        )
    network = view(model.network)
    network.set_attn_implementation("eager")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        adapter = import_peft().get_peft_model(network, _create_lora_config(model, config.rank))
    optimizer = torch.optim.Adam([weight for weight in adapter.parameters() if weight.requires_grad])

    rng = random.Random(config.seed)
    batches = [
        (epoch, batch)
        for epoch in range(config.epochs)
        for batch in batched(rng.sample(examples, len(examples)), config.batch)
    ]
    losses: list[list[float]] = [[] for _ in range(config.epochs)]
    for step_index, (epoch, batch) in enumerate(
        track_progress(batches, "Training the weak model", len(batches))
    ):
        optimizer.param_groups[0]["lr"] = config.rate * (1 - step_index / len(batches))
        optimizer.zero_grad()
        for micro_batch in _split_into_micro_batches(batch):
            with torch.enable_grad():
                loss = _compute_token_losses(model, network, micro_batch)
                (loss.sum() / sum(len(answer) for _, answer in batch)).backward()
            _check_loss(loss, config)
            losses[epoch] += loss.tolist()
        optimizer.step()
    with torch.no_grad():  # no loss has been computed since the last step
        _check_loss(_compute_token_losses(model, network, examples[:1]), config)

    metadata = AdapterMetadata(
        model=model.identity.name,
        fingerprint=model.identity.fingerprint,
        training=config,
        examples=len(examples),
        losses=[fmean(epoch) for epoch in losses],
    )
    adapter.save_pretrained(output_directory, save_embedding_layers=False)
    (output_directory / lora.METADATA_FILE).write_text(metadata.model_dump_json(indent=2))
    return metadata


def _check_loss(loss: Tensor, config: AdapterTrainingConfig) -> None:
    if not loss.isfinite().all():
        raise UnbluffError(
            f"Training diverged with rate={config.rate}: the loss is not finite. "
            "Try --dtype float32, or a lower --rate."
        )


def _create_lora_config(model: Model, rank: int) -> Any:
    projections = {
        name: module
        for block in model.layers
        for name, module in block.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and ("attn" in name or "attention" in name)
    }
    return import_peft().LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=2 * rank,
        target_modules=sorted(projections),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in projections.values()),
    )


def _split_into_micro_batches(batch: Sequence[TrainingExample]) -> Iterator[Sequence[TrainingExample]]:
    """Yield groups of examples of similar length, which minimizes padding."""
    batch = sorted(batch, key=lambda example: -sum(map(len, example)))
    while batch:
        size = max(1, _MICRO_BATCH_TOKENS // sum(map(len, batch[0])))
        yield batch[:size]
        batch = batch[size:]


def _compute_token_losses(model: Model, network: Any, examples: Sequence[TrainingExample]) -> Tensor:
    """Return the loss of each answer token. Causal attention needs no mask for right padding."""
    inputs = [torch.tensor(prompt + answer[:-1]) for prompt, answer in examples]
    targets = [torch.tensor([_IGNORE_INDEX] * (len(prompt) - 1) + answer) for prompt, answer in examples]
    ids = pad_sequence(inputs, batch_first=True).to(model.device)
    labels = pad_sequence(targets, batch_first=True, padding_value=_IGNORE_INDEX).to(model.device)
    states = network.get_decoder()(input_ids=ids, use_cache=False).last_hidden_state.to(model.device)
    is_target = labels != _IGNORE_INDEX
    return cross_entropy(model.compute_logits(states[is_target]), labels[is_target], reduction="none")
