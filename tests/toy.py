"""A tiny model that answers with one letter, and questions that it gets right exactly where it is sure."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

import tiny
import torch

import unbluff
from unbluff.engine import Engine, Request, load_model
from unbluff.methods.prompts import Prompt

LETTERS = "wxyz"
PROMPT = Prompt(instruction="Quiz", max_new_tokens=6)


@dataclass
class Toy:
    model: str  # a folder
    prompt: Path
    train: Path  # JSON Lines files of question and answer
    test: Path

    def fit_guard(self, data=None, **options):
        defaults = {"judge": "match", "prompt": self.prompt, "dtype": "float32", "device": "cpu"}
        return unbluff.fit(self.train if data is None else data, self.model, **defaults | options)


def build_toy(directory, blocks=2):
    """Three dimensions of the residual stream spell out ": x\\n". Which letter comes depends on the question."""
    network, tokenizer = tiny.create_network(num_hidden_layers=blocks), tiny.create_tokenizer(chat=True)
    embedding, head = network.get_input_embeddings().weight.data, network.get_output_embeddings().weight.data
    for layer in network.model.layers:
        layer.self_attn.o_proj.weight.data[:3] = layer.mlp.down_proj.weight.data[:3] = 0
    embedding[:, :3] = head[:, :3] = 0
    head *= 5
    for dimension, (before, after) in enumerate([(":", " "), (" ", LETTERS), (LETTERS, "\n")]):
        embedding[tokenizer.encode(before), dimension] = 4
        head[tokenizer.encode(after), dimension] = 20
    toy = Toy(
        str(directory / "model"),
        directory / "prompt.json",
        directory / "train.jsonl",
        directory / "test.jsonl",
    )
    network.save_pretrained(toy.model)
    tokenizer.save_pretrained(toy.model)
    toy.prompt.write_text(PROMPT.model_dump_json())

    rng = random.Random(0)
    questions = ["".join(rng.choices("bcdfghjklmnp0123456789", k=8)) + "?" for _ in range(400)]
    requests = (Request(PROMPT.encode_question(tokenizer, q), max_tokens=2) for q in questions)
    results = list(Engine([load_model((network, tokenizer))]).decode_requests(requests))
    median_score = torch.stack([result.scores.sum() for result in results]).median()
    lines = [
        json.dumps(
            {
                "question": q,
                "answer": r.text.strip() if r.scores.sum() > median_score else rng.choice("qrstuv"),
            }
        )
        for q, r in zip(questions, results)
    ]
    toy.train.write_text("\n".join(lines[:300]))
    toy.test.write_text("\n".join(lines[300:]))
    return toy


def read_records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
