"""Tiny random models of every supported family, with a byte-level tokenizer. Nothing is downloaded."""

import random
from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from unbluff.engine import Request, load_model

VOCABULARY = 260
CHAT_TEMPLATE = (
    "<s>{% for m in messages %}[{{ m.role }}]\n{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n{% endif %}"
)
_SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,
    "bos_token_id": 256,
    "eos_token_id": 257,
    "pad_token_id": 257,
}
_GROUPED = {"num_key_value_heads": 2}
_MIXED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
FAMILIES = {
    "llama": _GROUPED | {"head_dim": 12},  # not the width divided by the heads
    "mistral": _GROUPED | {"sliding_window": 5},
    "mixtral": _GROUPED | {"num_local_experts": 3},
    "qwen2": _GROUPED | _MIXED | {"use_sliding_window": True},
    "qwen3": _GROUPED | {"head_dim": 16},
    "gemma2": _GROUPED
    | _MIXED
    | {"head_dim": 16, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    "gemma3_text": _GROUPED | _MIXED | {"head_dim": 16},
    "phi3": _GROUPED | {"sliding_window": 6},
    "olmo2": _GROUPED,
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
}


def create_tokenizer(chat=False):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>", "<end>", "<unused>"])
    template = CHAT_TEMPLATE if chat else None
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def create_network(family="llama", seed=0, **settings):
    """A fresh stock model with eager attention."""
    config = AutoConfig.for_model(family, **(_SHAPE | FAMILIES.get(family, {}) | settings))
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


@cache
def get_network_and_model(family="llama"):
    """The stock model and the engine's view of it, shared between tests: do not change them."""
    unmodified = create_network(family)
    return unmodified, load_model((unmodified, create_tokenizer()))


def save_checkpoint(directory, family="llama", chat=False, **settings):
    create_network(family, **settings).save_pretrained(directory)
    create_tokenizer(chat).save_pretrained(directory)
    return str(directory)


def create_request_tree(model, **options):
    """Two passages under one trunk, with questions on each, at several strengths."""
    rng = random.Random(0)

    def draw_tokens(count):
        return rng.choices(range(256), k=count)

    torch.manual_seed(1)
    steering_vectors = [
        None,
        torch.randn(model.head_steering_shape) * 0.3,
        torch.randn(model.head_steering_shape),
    ]
    prefix, passages = draw_tokens(9), [draw_tokens(7), draw_tokens(30)]
    prompts = [prefix + passage + draw_tokens(size) for size in (1, 6) for passage in passages]
    continuation = {} if options else {"continuation_token_ids": draw_tokens(5)}
    return [
        Request(prompt, steering_vector=shift, **continuation, **options)
        for prompt in prompts
        for shift in steering_vectors
    ]
