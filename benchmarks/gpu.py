"""The engine beside transformers' `generate` on a GPU, with random weights in the shape of Llama-3-8B.

    python benchmarks/gpu.py            # needs 60 GB on the card, and no download
    python benchmarks/gpu.py --small    # a small shape, which checks this script on any machine

Answers have a fixed length. The five steering vectors are random, and `generate` is not charged for steering.
`generate` runs at each of `--batch-sizes`, and its best time counts.
"""

import argparse
from statistics import median

import numpy as np
import torch
from peers import count_matmul_flops, measure_hardware_limits, print_setup, print_table, time_call
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from unbluff.engine import Engine, Request, load_model
from unbluff.engine.loading import resolve_device, resolve_dtype

PREFIX_TOKENS, QUESTION_TOKENS, CHOICE_TOKENS, SHORT_TOKENS, LONG_TOKENS = 150, 22, 12, 6, 128
STRENGTH_COUNT, CHOICE_COUNT = 5, 8
SHAPES = {  # vocabulary, width, MLP's width, blocks, heads, key heads
    False: (128256, 4096, 14336, 32, 32, 8),
    True: (1024, 128, 256, 2, 4, 2),
}


class Workloads:
    """Every call draws new questions after one shared prefix."""

    def __init__(self, small):
        device = resolve_device("auto")
        fields = (
            "vocab_size",
            "hidden_size",
            "intermediate_size",
            "num_hidden_layers",
            "num_attention_heads",
        )
        config = LlamaConfig(**dict(zip((*fields, "num_key_value_heads"), SHAPES[small])), eos_token_id=None)
        with device:
            self.network = AutoModelForCausalLM.from_config(
                config, dtype=resolve_dtype("auto", device)
            ).eval()
        vocabulary = models.WordLevel({str(token): token for token in range(config.vocab_size)}, "0")
        self.model = load_model(
            (self.network, PreTrainedTokenizerFast(tokenizer_object=Tokenizer(vocabulary)))
        )
        self.engine, self.rng = Engine([self.model]), np.random.default_rng(0)
        self.vectors = [
            torch.randn(self.model.head_steering_shape) * 0.01 * (i + 1) for i in range(STRENGTH_COUNT)
        ]
        self.prefix = self.draw_tokens(PREFIX_TOKENS)

    def draw_tokens(self, *shape):
        return self.rng.integers(self.network.config.vocab_size, size=shape).tolist()

    def draw_prompts(self, count):
        return [self.prefix + question for question in self.draw_tokens(count, QUESTION_TOKENS)]

    def run_engine(self, count, new_tokens, vectors):
        """With a guard's stop strings, which these tokens never match."""
        options = {
            "max_tokens": new_tokens,
            "stop": ("\n", "\nQ:"),
            "skip_reasoning": True,
            "speculate": True,
        }
        requests = (
            Request(p, steering_vector=vector, **options)
            for p in self.draw_prompts(count)
            for vector in vectors
        )
        assert all(len(result.tokens) == new_tokens for result in self.engine.decode_requests(requests))

    def run_generate(self, count, new_tokens, batch_size):
        for ids in torch.tensor(self.draw_prompts(count), device=self.model.device).split(batch_size):
            self.network.generate(
                ids, attention_mask=torch.ones_like(ids), max_new_tokens=new_tokens
            ).tolist()

    def score_choices(self, count):
        choices = zip(self.draw_prompts(count), self.draw_tokens(count, CHOICE_COUNT, CHOICE_TOKENS))
        list(
            self.engine.score_requests(
                Request(prompt, choice) for prompt, group in choices for choice in group
            )
        )


def measure_seconds(function, *arguments):
    function(*arguments)
    return median(time_call(function, *arguments)[1] for _ in range(3))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--questions", type=int, default=512, help="half as many get long answers")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[128, 256, 512])
    options = parser.parse_args()

    workloads, count = Workloads(options.small), options.questions
    model, rows = workloads.model, []
    print_setup(model)
    for prompt_count, new_tokens, vectors in [
        (count // 2, LONG_TOKENS, [None]),
        (count, SHORT_TOKENS, [None]),
        (count, SHORT_TOKENS, workloads.vectors),
        (1, LONG_TOKENS, [None]),
        (1, SHORT_TOKENS, workloads.vectors),
    ]:
        seconds = measure_seconds(workloads.run_engine, prompt_count, new_tokens, vectors)
        peer_seconds = min(
            measure_seconds(workloads.run_generate, prompt_count, new_tokens, size)
            for size in {min(size, prompt_count) for size in options.batch_sizes}
        )
        rows.append(
            [
                *map(str, (prompt_count, new_tokens, len(vectors))),
                seconds,
                peer_seconds,
                peer_seconds / seconds,
            ]
        )
    print_table(
        ["Prompts", "New tokens", "Strengths", "Engine, s", "One `generate`, s", "Relative throughput"], rows
    )

    read_count = count * CHOICE_COUNT * CHOICE_TOKENS
    operations = count_matmul_flops(model, count * (QUESTION_TOKENS - CHOICE_COUNT) + read_count, read_count)
    rate, peak_rate = (
        operations / measure_seconds(workloads.score_choices, count),
        measure_hardware_limits(model.dtype, model.device)[0],
    )
    print_table(
        ["Scoring, TFLOP/s", "Matrix products alone", "Fraction"],
        [[rate / 1e12, peak_rate / 1e12, rate / peak_rate]],
    )


if __name__ == "__main__":
    main()
