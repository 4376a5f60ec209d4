"""The methods as their papers' formulas, slowly: whole stock models, one sequence, one position at a time."""

import math
import random
import re

import reference
import tiny
import torch


def interpolate_weights(a, b, alpha, blend="slerp"):
    if blend == "slerp_rows" and a.ndim > 1:
        return torch.stack([interpolate_weights(x, y, alpha, blend) for x, y in zip(a, b)])
    a, b = a.double(), b.double()
    if blend.startswith("duplicate"):
        return b if blend == "duplicate_upper" else a
    if blend.startswith("bcerp"):
        h = (
            (a + b) / 2
            if blend == "bcerp" or not (a + b).any()
            else (a.norm() + b.norm()) / 2 * (a + b) / (a + b).norm()
        )
        return (1 - alpha) ** 2 * a + 2 * alpha * (1 - alpha) * h + alpha**2 * b
    if blend != "lerp" and min(a.norm(), b.norm()) >= 1e-12:
        cosine = float((a * b).sum() / (a.norm() * b.norm()))
        if abs(cosine) <= 0.9995:
            theta = math.acos(cosine)
            return (math.sin((1 - alpha) * theta) * a + math.sin(alpha * theta) * b) / math.sin(theta)
    return (1 - alpha) * a + alpha * b


def insert_blocks(original, positions, blend="slerp"):
    """A new stock model, built from a deeper config and filled weight by weight."""
    family, depth, old = original.config.model_type, original.config.num_hidden_layers, original.state_dict()
    plan = [(i, new) for i in range(depth) for new in ([False, True] if i in positions else [False])]
    settings = {"num_hidden_layers": len(plan)}
    if "layer_types" in tiny.FAMILIES[family]:
        settings["layer_types"] = [original.config.layer_types[i] for i, _ in plan]
    network = tiny.create_network(family, **settings)
    for key, target in network.state_dict().items():
        if not (match := re.fullmatch(r"(.*\.(?:layers|h)\.)(\d+)(\..*)", key)):
            target.copy_(old[key])
            continue
        i, new = plan[int(match[2])]
        weight = old[f"{match[1]}{i}{match[3]}"]
        if new:
            kind = ("slerp" if i / depth < 0.5 else "lerp") if blend == "mix" else blend
            alpha = 1 / (1 + math.exp(-4 * (i / depth - 0.375)))
            turn = torch.t if family == "gpt2" else torch.clone  # GPT-2 stores its matrices transposed
            weight = turn(
                interpolate_weights(turn(weight), turn(old[f"{match[1]}{i + 1}{match[3]}"]), alpha, kind)
            )
        target.copy_(weight)
    if family == "gpt2":
        for block, (i, _) in zip(network.transformer.h, plan):
            block.attn.scaling = original.transformer.h[i].attn.scaling
    return network


def compute_exit_logprobs(network, prompt, answer, index, steering_vector=None):
    """Log-probabilities from exit `index`, by running the stock head on that state in place of the last one."""
    output, _ = reference.run_forward(network, [*prompt, *answer], steering_vector, len(prompt) - 1)
    names = ("model.norm", "transformer.ln_f", "gpt_neox.final_layer_norm")
    (norm,) = (module for name, module in network.named_modules() if name in names)
    with norm.register_forward_pre_hook(lambda module, args: (output.hidden_states[index],)):
        return reference.compute_logprobs(network, prompt, answer)


def compute_dola_scores(network, prompt, answer, exits, steering_vector=None):
    """The weak distribution at each position."""

    def kl(x, y):
        return (x * (x / y).log()).sum()

    def jsd(p, q):
        p, q = p.double().exp(), q.double().exp()
        return kl(p, (p + q) / 2) / 2 + kl(q, (p + q) / 2) / 2

    expert = reference.compute_logprobs(network, prompt, answer, steering_vector)
    candidates = [compute_exit_logprobs(network, prompt, answer, index, steering_vector) for index in exits]
    return torch.stack(
        [max((q[t] for q in candidates), key=lambda q: jsd(p, q)) for t, p in enumerate(expert)]
    )


def select_key_tokens(network, tokenizer, text, eta=10, seed=0):
    ids = tokenizer.encode(text)
    scores, count = reference.score_answer(network, ids[:1], ids[1:]).tolist(), len(ids) - 1
    pool = sorted(range(count), key=scores.__getitem__)[: max(1, math.floor(0.015 * eta * count + 1e-9))]
    drawn = random.Random(seed).sample(sorted(pool), max(1, math.floor(0.01 * eta * count + 1e-9)))
    return tokenizer.decode([ids[1 + index] for index in sorted(drawn)])


def compute_choice_scores(combined, expert, answer, rho=0.0, raw=False):
    scores = []
    for f, p, token in zip(combined, expert.exp(), answer, strict=True):
        scores.append(
            float((f if raw else f.log_softmax(0))[token]) if p[token] >= rho * p.max() else -1000.0
        )
    return torch.tensor(scores)


def select_next_token(f, logp, earlier, rho, penalty):
    f = f.masked_fill(logp.exp() < rho * logp.exp().max(), -math.inf)
    for token in set(earlier):
        f[token] = f[token] / penalty if f[token] > 0 else f[token] * penalty
    return int(f.argmax())


def randomise_weights(network):
    """Fresh models have equal norm gains and zero biases, which would hide a mistake in handling either."""
    generator = torch.Generator().manual_seed(2)
    for weight in network.parameters():
        if weight.ndim == 1:
            weight.data += 0.2 * torch.randn(weight.shape, generator=generator)
    return network.requires_grad_(False)
