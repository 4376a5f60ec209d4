"""Empty and out-of-range values get an error that names the parameter and its value."""

import re

import pytest
import tiny

import unbluff
from unbluff.errors import InputError

ROWS = [{"question": f"What is {n} + 1?", "answer": str(n + 1), "wrong": "x"} for n in range(10)]


@pytest.mark.parametrize(
    ("method", "name", "value"),
    [
        ("pli", "at", "[]"),
        ("pli", "at", "[9]"),
        ("pli", "at", "[1,1]"),
        ("pli", "ratio", "[]"),
        ("pli", "ratio", "1.5"),
        ("icd", "adapter", '""'),
        ("icd", "prompt", '""'),
        ("icd", "beta", "0"),
        ("cd", "amateur", '""'),
        ("dola", "exits", "[]"),
        ("dola", "exits", "[4]"),
        ("iti", "heads", "17"),
        ("iti", "questions", "2"),
        ("iti", "seed", str(2**64)),
        ("iti", "strength", "inf"),
        ("iti", "max_ce_increase", "-1"),
        ("learned", "epochs", "0"),
        ("sh2", "eta", "101"),
        ("penalty", "factor", "0"),
    ],
)
def test_invalid_method_option_is_named_with_its_value(method, name, value):
    spec = f"{method}({name}={value})"
    with pytest.raises(InputError) as error:
        unbluff.generate("Hi", tiny.get_network_and_model()[1], spec, fit_on=ROWS, max_new_tokens=1)
    assert re.search(f"{name}.*{re.escape(value)}", str(error.value).replace(repr(spec), ""))


EMPTY_STUDY_PARAMETERS = [(name, "") for name in ("model", "protocol", "prompt", "out", "ray")]
INVALID_PARAMETERS = {
    "generate": [
        *(
            (name, "")
            for name in ("prompts", "model", "method", "guard", "fit_on", "judge", "device", "dtype")
        ),
        *(("prompts", None), ("max_new_tokens", 0), ("max_new_tokens", 2.5), ("seed", 0.5)),
        *(("temperature", -1), ("temperature", float("inf")), ("temperature", None)),
    ],
    "search": [*EMPTY_STUDY_PARAMETERS, ("data", ""), ("limit", -2), ("limit", 1.5)],
    "analyze": [*EMPTY_STUDY_PARAMETERS, ("judge", ""), ("fit_on", ""), ("guard", ""), ("limit", 0)],
}


@pytest.mark.parametrize(
    ("function", "name", "value"),
    [(function, *case) for function, cases in INVALID_PARAMETERS.items() for case in cases],
)
def test_invalid_parameter_is_named_with_its_value(function, name, value, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = ("kl", ROWS) if function == "analyze" else ()
    options = {"generate": {"prompts": "Hi"}, "search": {"data": ROWS}, "analyze": {}}[function]
    options |= {"model": (tiny.create_network(), tiny.create_tokenizer()), name: value}
    with pytest.raises(InputError, match=f"{name}.*{re.escape(repr(value))}"):
        getattr(unbluff, function)(*arguments, **options)
