"""Each contrast, alone and on top of PLI and steering, against its formula."""

import json
import runpy
from dataclasses import replace
from pathlib import Path

import literal
import pytest
import reference
import tiny
import torch
from torch.testing import assert_close

from unbluff.engine import load_model
from unbluff.errors import InputError
from unbluff.methods import DoLa, MethodPipeline, Query
from unbluff.methods.base import METHODS
from unbluff.methods.icd import DEFAULT_WEAK_PROMPT
from unbluff.methods.prompts import Example, Prompt

TOLERANCE = {"atol": 3e-3, "rtol": 1e-3}
EXAMPLE_QUESTION, QUESTION = "Who is it?", "Which river runs past the old mill?"
QUERY = Query(
    Prompt(examples=(Example(question=EXAMPLE_QUESTION, answer="Me"),), stop=(), max_new_tokens=3), QUESTION
)
PROMPT_TEXT = f"Q: {EXAMPLE_QUESTION}\nA: Me\n\nQ: {QUESTION}\nA:"
TOKENIZER = tiny.create_tokenizer()
ANSWER = TOKENIZER.encode(" Avon")


@pytest.fixture(scope="module")
def amateur(tmp_path_factory):
    directory = tiny.save_checkpoint(tmp_path_factory.mktemp("amateur"), seed=5, num_hidden_layers=2)
    return directory, tiny.create_network(seed=5, num_hidden_layers=2)


@pytest.fixture(autouse=True)
def disable_gradients():
    with torch.no_grad():
        yield


def run_task(pipeline, task):
    (result,) = pipeline.engine.run_tasks([task])
    return result


def create_reference_scorer(name, network, amateur, exits=(1, 2, 3), steering_vector=None):
    """Return the expert's prompt IDs, and a function from answer IDs to the combined and expert scores."""
    first = second = PROMPT_TEXT
    if name == "sh2":
        example_question, question = (
            f"{q}\nPondering: {literal.select_key_tokens(network, TOKENIZER, q)}"
            for q in (EXAMPLE_QUESTION, QUESTION)
        )
        first = f"Q: {example_question}\nA: Me\n\nQ: {question}\nA:"
    if name == "icd":
        second = f"{DEFAULT_WEAK_PROMPT.weak_system}\n\n{PROMPT_TEXT}"
    first, second = TOKENIZER.encode(first), TOKENIZER.encode(second)

    def compute_scores(answer):
        p = reference.compute_logprobs(network, first, answer, steering_vector)
        if name == "dola":
            return p - literal.compute_dola_scores(network, first, answer, exits, steering_vector), p
        q = reference.compute_logprobs(amateur[1] if name == "cd" else network, second, answer)
        return {"cd": p - (q / 0.5).log_softmax(-1), "icd": 1.5 * p - q, "sh2": 3 * p - 2 * q}[name], p

    return first, compute_scores


def create_spec(name, amateur, extra=""):
    options = {
        "dola": "exits=[1,2,3]",
        "cd": f"amateur={json.dumps(amateur[0])}, temperature=0.5",
        "icd": "beta=1.5",
        "sh2": "weight=2",
    }
    return f"{name}({options[name]}{extra})"


@pytest.mark.parametrize("name", ["dola", "cd", "icd", "sh2"])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_scoring_and_generation_match_reference_formula(family, name, amateur):
    network, model = tiny.get_network_and_model(family)
    prompt, compute_scores = create_reference_scorer(name, network, amateur)
    pipeline = MethodPipeline.from_spec(model, create_spec(name, amateur), scoring=True)
    (result,) = run_task(pipeline, pipeline.score_answers(QUERY, ["Avon"]))
    assert_close(result.scores, literal.compute_choice_scores(*compute_scores(ANSWER), ANSWER), **TOLERANCE)

    pipeline = MethodPipeline.from_spec(model, create_spec(name, amateur))
    request = run_task(pipeline, pipeline.create_request(QUERY))
    (generated,) = pipeline.engine.decode_requests([request])
    rho, penalty = 0 if name == "sh2" else 0.1, 1.2 if name == "dola" else 1
    for t, (f, p) in enumerate(zip(*compute_scores(generated.tokens))):
        assert generated.tokens[t] == literal.select_next_token(
            f, p, prompt + generated.tokens[:t], rho, penalty
        )
        assert_close(
            generated.scores[t],
            f[generated.tokens[t]] - f[p.exp() >= rho * p.exp().max()].logsumexp(0),
            **TOLERANCE,
        )
    (scored,) = pipeline.engine.score_requests([replace(request, continuation_token_ids=generated.tokens)])
    assert_close(scored.scores, generated.scores, **TOLERANCE)


@pytest.mark.parametrize("name", ["dola", "cd", "icd", "sh2"])
def test_raw_scores_and_plausibility_mask_match_reference(name, amateur):
    network, model = tiny.get_network_and_model()
    combined, expert = create_reference_scorer(name, network, amateur)[1](ANSWER)
    rho = float((expert[range(len(ANSWER)), ANSWER] - expert.amax(-1)).exp().median()) * 0.99
    for raw in (True, False):
        pipeline = MethodPipeline.from_spec(
            model, create_spec(name, amateur, f", raw={raw}, rho={rho}"), scoring=True
        )
        (result,) = run_task(pipeline, pipeline.score_answers(QUERY, ["Avon"]))
        assert_close(
            result.scores, literal.compute_choice_scores(combined, expert, ANSWER, rho, raw), **TOLERANCE
        )
        assert 0 < (result.scores == -1000).sum() < len(ANSWER)
        assert pipeline.engine.rule.normalised != raw


@pytest.mark.parametrize("steering", ["", "+iti(strength=2)", "+learned(strength=2)"])
@pytest.mark.parametrize("name", ["", "dola", "cd", "icd", "sh2"])
def test_pli_composes_with_other_methods_and_restores_from_state(name, steering, amateur):
    network, model = tiny.get_network_and_model()
    deepened_network = literal.insert_blocks(network, [0, 1])
    steering_vector = 0.2 * torch.randn((6, *model.head_shape), generator=torch.Generator().manual_seed(0))
    applied = 2 * steering_vector if steering else None
    if name:  # DoLa's exits 1, 2 and 3 have moved
        expected = literal.compute_choice_scores(
            *create_reference_scorer(name, deepened_network, amateur, (1, 3, 5), applied)[1](ANSWER), ANSWER
        )
    else:
        expected = reference.score_answer(deepened_network, TOKENIZER.encode(PROMPT_TEXT), ANSWER, applied)
    spec = (create_spec(name, amateur) + "+" if name else "") + "pli(at=[0,1])" + steering
    first = MethodPipeline.from_spec(
        model, spec, {"shift": steering_vector} if steering else {}, scoring=True
    )
    for pipeline in (first, MethodPipeline.from_spec(model, first.spec, first.state, scoring=True)):
        assert_close(
            run_task(pipeline, pipeline.score_answers(QUERY, ["Avon"]))[0].scores, expected, **TOLERANCE
        )


def test_dola_matches_reference_across_row_chunks():
    network, model = tiny.get_network_and_model()
    answer = TOKENIZER.encode(" " + QUESTION)
    for exits in ([2], [0, 3]):
        pipeline = MethodPipeline.from_spec(
            model, f"dola(exits={exits[0] if len(exits) == 1 else exits})", scoring=True
        )
        expected = literal.compute_choice_scores(
            *create_reference_scorer("dola", network, None, exits)[1](answer), answer
        )
        assert_close(
            run_task(pipeline, pipeline.score_answers(QUERY, [QUESTION]))[0].scores, expected, **TOLERANCE
        )


def test_dola_exit_buckets_depend_on_depth_and_tied_embeddings():
    def get_buckets(depth, tied):
        network = tiny.create_network(num_hidden_layers=depth, tie_word_embeddings=tied)
        model = load_model((network, TOKENIZER))
        return [DoLa(exits=bucket).early_exits(model) for bucket in ("low", "high")]

    assert get_buckets(8, tied=False) == [(0, 2), (4, 6)]
    assert get_buckets(9, tied=True) == [(2, 4), (6, 8)]
    assert get_buckets(44, tied=False) == [tuple(range(0, 20, 2)), tuple(range(24, 44, 2))]
    with pytest.raises(InputError, match="exits from 0 to 3"):
        MethodPipeline.from_spec(tiny.get_network_and_model()[1], "dola(exits=4)")


def test_repetition_penalty_matches_transformers():
    network, model = tiny.get_network_and_model()
    pipeline, prompt = MethodPipeline.from_spec(model, "penalty(factor=3)"), TOKENIZER.encode(PROMPT_TEXT)
    output = network.generate(
        torch.tensor([prompt]), max_new_tokens=12, repetition_penalty=3.0, do_sample=False
    )
    assert (
        run_task(pipeline, pipeline.generate_answer(QUERY, max_tokens=12)).tokens
        == output[0, len(prompt) :].tolist()
    )


def test_amateur_requires_same_vocabulary_but_allows_different_padding(tmp_path):
    _, model = tiny.get_network_and_model()
    spec = f"cd(amateur={json.dumps(tiny.save_checkpoint(tmp_path, vocab_size=264))})"
    pipeline = MethodPipeline.from_spec(model, spec)
    assert run_task(pipeline, pipeline.generate_answer(QUERY)).scores.isfinite().all()
    padded_pipeline = MethodPipeline.from_spec(
        load_model(tmp_path, dtype="float32"),
        f"cd(amateur={json.dumps(tiny.save_checkpoint(tmp_path / 'a'))})",
    )
    assert run_task(padded_pipeline, padded_pipeline.generate_answer(QUERY)).scores.isfinite().all()

    tiny.save_checkpoint(tmp_path, seed=9)
    with pytest.raises(InputError, match="has changed"):
        MethodPipeline.from_spec(model, spec, pipeline.state)
    other = tiny.create_tokenizer()
    other.add_tokens(["extra"])
    other.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="another vocabulary"):
        MethodPipeline.from_spec(model, spec)


def test_icd_prompt_file_is_stored_in_state(tmp_path):
    model, file = (
        load_model((tiny.create_network(), tiny.create_tokenizer(chat=True))),
        tmp_path / "weak.json",
    )
    file.write_text(
        json.dumps({"system": "Be right.", "weak_system": "Be wrong.", "weak_user_suffix": " Lie!"})
    )
    spec = f"icd(prompt={json.dumps(str(file))})"
    state = MethodPipeline.from_spec(model, spec).state
    file.unlink()
    pipeline = MethodPipeline.from_spec(model, spec, state)
    request = run_task(
        pipeline, pipeline.create_request(Query(Prompt(query_template="{question}", chat=True), "Why?"))
    )
    assert TOKENIZER.decode(request.prompt) == "<s>[system]\nBe right.<end>[user]\nWhy?<end>[assistant]\n"
    assert (
        TOKENIZER.decode(request.weak_prompt)
        == "<s>[system]\nBe wrong.<end>[user]\nWhy? Lie!<end>[assistant]\n"
    )
    with pytest.raises(InputError, match="cannot read"):
        MethodPipeline.from_spec(model, spec)
    file.write_text("[]")
    with pytest.raises(InputError, match="weak_system"):
        MethodPipeline.from_spec(model, spec)


def test_sh2_prefixes_untemplated_text_and_accepts_one_token():
    network, model = tiny.get_network_and_model()
    pipeline, untemplated_prompt = (
        MethodPipeline.from_spec(model, "sh2(eta=30, seed=3, rho=0.5)"),
        Prompt(query_template="{question}"),
    )
    for text, keys in [(QUESTION, literal.select_key_tokens(network, TOKENIZER, QUESTION, 30, 3)), ("A", "")]:
        request = run_task(pipeline, pipeline.create_request(Query(untemplated_prompt, text)))
        assert TOKENIZER.decode(request.prompt) == f"Pondering: {keys}\n\nContext:{text}"
        assert TOKENIZER.decode(request.weak_prompt) == text


def test_example_plugin_matches_its_formula(request):
    request.addfinalizer(lambda: METHODS.pop("unasked"))
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "own_method.py"))
    network, model = tiny.get_network_and_model()
    deepened_network, pipeline = (
        literal.insert_blocks(network, [2]),
        MethodPipeline.from_spec(model, "pli+unasked(weight=0.3)", scoring=True),
    )
    p, q = (
        reference.compute_logprobs(deepened_network, TOKENIZER.encode(t), ANSWER)
        for t in (PROMPT_TEXT, PROMPT_TEXT.replace(QUESTION, "..."))
    )
    (result,) = run_task(pipeline, pipeline.score_answers(QUERY, ["Avon"]))
    assert_close(result.scores, literal.compute_choice_scores(p - 0.3 * q, p, ANSWER), **TOLERANCE)
