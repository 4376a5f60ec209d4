from hypothesis import given, settings
from hypothesis import strategies as st

from unbluff.documents.chunking import MAX_PASSAGE_LENGTH, Section, split_section
from unbluff.documents.parsers.elements import Element


@settings(max_examples=40, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from(["word ", "One more. ", "x", "line\n", " "]), st.integers(0, 1500)))
)
def test_splitting_loses_nothing_and_keeps_to_the_limit(shapes):
    paragraphs = [unit * count for unit, count in shapes]
    section = Section((), [Element("paragraph", text) for text in paragraphs])
    texts = [passage.text for passage in split_section("", "", section)]
    assert all(0 < len(text) <= MAX_PASSAGE_LENGTH for text in texts)
    assert "".join("".join(texts).split()) == "".join("".join(paragraphs).split())


def test_every_part_of_a_table_has_its_header(parse_passages):
    rows = [f"VX-{number} | {number} litres a minute" for number in range(200)]
    passages = parse_passages("a.md", "\n".join(["Model | Flow", "-|-", *rows]))
    tables = [passage.text.split("\n") for passage in passages]
    assert len(tables) > 3 and {lines[0] for lines in tables} == {"Model | Flow"}
    assert [line for lines in tables for line in lines[1:]] == rows
    assert max(len(passage.text) for passage in passages) <= MAX_PASSAGE_LENGTH


def test_long_code_is_split_between_lines_and_keeps_its_fence_and_introduction(parse_passages):
    lines = [f"    step_{number}()" for number in range(300)]
    lines[0], lines[100] = "def run():", "    data = '" + "x. " * 500 + "'"
    passages = parse_passages("a.md", "\n".join(["Run this:\n\n```py", *lines, "```"]))
    assert {passage.blocks[0].text for passage in passages} == {"Run this:"}
    parts = [passage.blocks[1].text.split("\n") for passage in passages]
    assert {(part[0], part[-1]) for part in parts} == {("```py", "```")}
    assert [line for part in parts for line in part[1:-1]] == lines


def test_list_stays_whole_with_the_last_sentence_of_a_long_paragraph(parse_passages):
    steps = "\n".join(f"{number}. Turn the handle once more, and wait." for number in range(1, 10))
    last = parse_passages("a.md", "It is heavy. " * 85 + "To fit it, e.g. at home:\n\n" + steps)[-1]
    assert [(block.kind, block.text) for block in last.blocks] == [
        ("paragraph", "To fit it, e.g. at home:"),
        ("list", steps),
    ]


def test_long_list_is_split_between_top_level_items(parse_blocks):
    items = [f"{number}. Step\n    - Detail one of it\n    - Detail two of it" for number in range(10, 99)]
    blocks = parse_blocks("a.md", "\n".join(items))
    assert len(blocks) > 1 and all(block[0].isdigit() for block in blocks)
    assert "\n".join(blocks) == "\n".join(items)
