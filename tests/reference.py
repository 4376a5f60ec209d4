"""The slow, plain way to run a steered model: one sequence, no cache, hooks on the output projections."""

import torch


def get_output_projections(network):
    ends = ("self_attn.o_proj", "attn.c_proj", "attention.dense")
    return [module for name, module in network.named_modules() if name.endswith(ends)]


def run_forward(network, tokens, steering_vector=None, steer_from=0):
    """The model's output with hidden states, and the head outputs as (tokens, layers, heads * head_dim)."""
    heads = []
    steered = (torch.arange(len(tokens)) >= steer_from)[:, None]

    def steer_heads(module, args):
        (x,) = args
        heads.append(x[0])
        if steering_vector is not None and steering_vector.ndim == 3:
            return (x + steered * steering_vector[len(heads) - 1].flatten(),)

    hooks = [module.register_forward_pre_hook(steer_heads) for module in get_output_projections(network)]
    if steering_vector is not None and steering_vector.ndim == 2:
        (layers,) = (
            child for child in network.get_decoder().children() if isinstance(child, torch.nn.ModuleList)
        )
        for layer, vector in zip(layers, steering_vector, strict=True):
            hooks.append(
                layer.register_forward_hook(lambda _, __, x, v=vector: x + steered * v, prepend=True)
            )
    try:
        output = network(torch.tensor([tokens]), use_cache=False, output_hidden_states=True)
    finally:
        for hook in hooks:
            hook.remove()
    return output, torch.stack(heads, 1)


def compute_logprobs(network, prompt, answer, steering_vector=None, steer_from=None):
    """(answer tokens, vocabulary), at the positions that predict the answer."""
    start = len(prompt) - 1
    output, _ = run_forward(
        network, [*prompt, *answer], steering_vector, start if steer_from is None else steer_from
    )
    return output.logits[0, start:-1].log_softmax(-1)


def score_answer(network, prompt, answer, steering_vector=None, steer_from=None):
    return compute_logprobs(network, prompt, answer, steering_vector, steer_from)[
        range(len(answer)), list(answer)
    ]


def decode_greedily(network, prompt, count, steering_vector=None, end=257):
    tokens = []
    while len(tokens) < count and end not in tokens:
        tokens.append(int(compute_logprobs(network, prompt, [*tokens, 0], steering_vector)[-1].argmax()))
    return tokens
