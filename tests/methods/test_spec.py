import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from unbluff.errors import InputError
from unbluff.methods import CD, ICD, ITI, PLI, SH2, DoLa, Learned
from unbluff.methods.spec import format_spec, parse_spec

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=60)
numbers, proportions = st.floats(allow_nan=False, allow_infinity=False), st.floats(0, 1)
positions = st.lists(st.integers(0, 99), unique=True, min_size=1, max_size=4).map(tuple)
edits = st.builds(PLI, at=st.none() | positions, k=numbers, ratio=st.none() | st.tuples(proportions))
steerings = st.builds(ITI, strength=numbers, prompted=st.booleans()) | st.builds(Learned, seed=st.integers())
contrasts = st.one_of(
    st.builds(DoLa, exits=st.sampled_from(["low", "high"]) | positions, raw=st.booleans()),
    st.builds(
        CD,
        amateur=st.text(min_size=1) | st.sampled_from(["null", "a+b/c (1)", "1e+5"]),
        rho=st.none() | proportions,
    ),
    st.builds(ICD, adapter=st.none() | st.text(min_size=1)),
    st.builds(SH2, weight=st.none() | proportions),
)
method_tuples = st.tuples(*(st.none() | kind for kind in (edits, steerings, contrasts))).map(
    lambda methods: tuple(method for method in methods if method)
)


@SEEDED
@given(method_tuples, st.booleans())
def test_formatted_spec_parses_to_same_methods_in_any_order(methods, include_defaults):
    assert parse_spec(format_spec(methods, include_defaults)) == methods
    assert parse_spec(format_spec(methods[::-1], include_defaults)) == methods


@SEEDED
@given(
    st.lists(
        st.sampled_from([*"()[],=+\"' \\", "pli", "dola", "at", "exits", "3", "null"]) | st.text(max_size=2)
    )
)
def test_any_text_is_rejected_or_has_canonical_form(pieces):
    methods = ()
    with contextlib.suppress(InputError):
        methods = parse_spec("".join(pieces))
    assert parse_spec(format_spec(methods)) == methods


def test_documented_specs_parse():
    assert parse_spec("base") == ()
    assert parse_spec(" pli( at=[8, 24,28], blend=lerp ) + DoLa") == (
        PLI(at=(8, 24, 28), blend="lerp"),
        DoLa(),
    )
    assert parse_spec("cd(amateur=HuggingFaceTB/SmolLM2-135M-Instruct)")[0].amateur.endswith("135M-Instruct")
    assert parse_spec("dola(exits=16)+pli(at=3, ratio=0.5)") == (
        PLI(at=(3,), ratio=(0.5,)),
        DoLa(exits=(16,)),
    )
    assert format_spec(parse_spec("dola(exits=high)+pli()")) == "pli+dola"


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("", "expected a name"),
        ("pli+", "expected a name"),
        ("pli(at=[1,2)", "expected ','"),
        ("pil", "Unknown method: pil"),
        ("dolla", "Did you mean dola"),
        ("pli(blnd=lerp)", "Did you mean blend"),
        ("pli(blend=slurp)", "pli blend: .*'slerp'"),
        ("pli(k=1, k=2)", "given twice"),
        ("pli(k=nan)", "finite"),
        ("dola(exits=[])", "dola exits"),
        ("dola(rho=2)", "dola rho"),
        ("cd", "cd amateur: Field required"),
        ("icd(adapter=a, prompt=b)", "not from both"),
        ("base+pli", "cannot be combined"),
        ("pli+pli", "both change the layers"),
        ("iti+learned", "both steer the same heads"),
        ("dola+icd", "each replaces the next-token scores"),
    ],
)
def test_invalid_spec_error_names_the_cause(spec, message):
    with pytest.raises(InputError, match=message):
        parse_spec(spec)
