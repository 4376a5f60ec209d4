"""FAQ pages, several paths, unreadable files, search terms and `list-passages`."""

import json

import pytest

from unbluff import InputError
from unbluff.documents import Index, Passage, read_documents
from unbluff.documents.tokenization import tokenize_texts

FAQ_PAGES = {
    "faq.md": "# FAQ\n\n## 1. Is it safe?\n\nA: Yes.\n\n## How do I clean it?\n\nTwo ways.\n\n### By hand\n\n- Rinse\n",
    "headings.html": "<h2>Q: Is it safe?</h2>Yes.<h2>How do I clean it?</h2>Two ways."
    "<h3>By hand</h3><ul><li>Rinse</ul>",
    "details.html": "<details><summary>Is it safe?</summary>Yes.</details>"
    "<dl><dt>How do I clean it?<dd><p>Two ways.<p>By hand:<ul><li>Rinse</ul></dl>",
}
KETTLE = "# Care\n\nDescale the kettle every {} days.\n\n# Warranty\n\nThe warranty lasts two years.\n"


def search_best_passage(documents, question):
    index = Index.from_documents(documents, "none")
    return index.passages[index.search_passages(question, 1)[0].passage_index]


@pytest.mark.parametrize("name", FAQ_PAGES)
def test_page_with_question_headings_is_a_faq(write_file, name):
    documents = read_documents(write_file(name, FAQ_PAGES[name]))
    assert documents.is_faq
    assert [(passage.heading, passage.text) for passage in documents.passages] == [
        ("Is it safe?", "Yes."),
        ("How do I clean it?", "Two ways.\n\nBy hand:\n\n- Rinse"),
    ]


def test_manual_with_a_few_question_headings_is_not_a_faq(parse_passages):
    text = "".join(f"# {heading}\n\nText.\n\n" for heading in ("Why?", "Care", "Use", "How?", "Parts"))
    assert not any(passage.is_faq_entry for passage in parse_passages("a.md", text))


def test_equal_questions_with_different_answers_are_qualified(write_file):
    text = "# Care\n## How often?\nEvery {} days.\n# Filter\n## How often?\nYearly.\n## Why?\nScale."
    documents = read_documents(
        [write_file("heron.md", text.format(60)), write_file("otter.md", text.format(14))]
    )
    headings = [passage.heading for passage in documents.passages]
    assert headings[::3] == ["heron: Care: How often?", "otter: Care: How often?"]
    assert headings[1:3] == ["Filter: How often?", "Why?"]


@pytest.mark.parametrize("convert_path", [str, lambda path: path])
def test_faq_and_manual_are_combined(write_file, convert_path):
    faq, manual = write_file("faq.csv", "question,answer\nSafe?,Yes."), write_file("manual/a.md", "Text.")
    write_file("manual/prices.csv", "question,answer\nPrice?,5")
    documents = read_documents([convert_path(path) for path in (faq, manual.parent, manual)])
    assert not documents.is_faq
    assert [(p.file, p.text, p.is_faq_entry) for p in documents.passages] == [
        ("faq.csv", "Yes.", True),
        ("a.md", "Text.", False),
    ]
    with pytest.raises(InputError, match="manuel: no such file"):
        read_documents([convert_path(faq), convert_path(faq.parent / "manuel")])


def test_colliding_file_names_include_their_directories(write_file):
    directories = [write_file(f"{name}/index.md", "Text.").parent for name in ("heron", "otter")]
    passages = read_documents(directories).passages
    assert [(passage.file, passage.content) for passage in passages] == [
        ("heron/index.md", "heron: Text."),
        ("otter/index.md", "otter: Text."),
    ]


@pytest.mark.parametrize(
    ("question", "expected_file", "expected_text"),
    [
        ("How often do I descale the Otter?", "otter-kettle.md", "14 days"),
        ("How often do I descale the Heron?", "heron-kettle.md", "60 days"),
        ("How long is the Otter's warranty?", "otter-kettle.md", "two years"),
        ("Tell me about the plover range", "c.md", "VX-100"),
        ("VX110", "c.md", "VX-110"),
        ("release 3.2.1", "c.md", "frost"),
        ("保修期多久？", "d.md", "两年"),
    ],
)
def test_search_uses_file_names_titles_codes_and_cjk(write_file, question, expected_file, expected_text):
    write_file("heron-kettle.md", KETTLE.format(60))
    write_file("otter-kettle.md", KETTLE.format(14))
    sections = [
        "VX-100",
        "VX-110 valve",
        "Release 1.2.3 fixed leaks.",
        "Release 3.2.1 added the new frost mode.",
    ]
    write_file("c.md", "---\ntitle: Plover range\n---\n" + "".join(f"# Part\n{text}\n" for text in sections))
    directory = write_file(
        "d.md", "# 保养\n\n每六十天除垢一次。\n\n# 保修\n\n保修期为购买之日起两年。"
    ).parent
    passage = search_best_passage(read_documents(directory), question)
    assert passage.file == expected_file and expected_text in passage.text


@pytest.mark.parametrize(
    ("file", "title", "expected"),
    [
        ("12.md", "12", "Care"),
        ("01-care.md", "01-care", "Care"),
        ("pumps/index.md", "Heron", "pumps > Heron > Care"),
    ],
)
def test_content_omits_redundant_labels(file, title, expected):
    assert Passage(file, "Care", "Rinse.", title).content == f"{expected}: Rinse."


def test_camel_case_is_split():
    assert tokenize_texts(["How do I set PoolTimeout?"]) == [["set", "pool", "timeout", "pooltimeout"]]


def test_stored_passages_and_terms_are_unchanged():
    assert Passage("heron.md", "Care", "Rinse.").content == "Care: Rinse."
    assert tokenize_texts(["The VX-110 runs 3.2.1"], version=1) == [["vx", "110", "run", "3", "2", "1"]]


def test_index_without_a_tokenizer_version_keeps_version_1():
    documents = read_documents(["Valve VX-110", "Pump"])
    catalog, tensors = Index.from_documents(documents, "none").get_state()
    assert Index.from_state(catalog, tensors).score_passages("ValveSeat")[0][0] > 0
    del catalog["tokenizer_version"]
    index = Index.from_state(catalog, tensors)
    assert index.score_passages("ValveSeat")[0][0] == 0
    assert index.with_documents(documents, None).tokenizer_version == 1


def test_list_passages_prints_json_lines_and_reports_unreadable_files(cli, write_file):
    write_file("broken.pdf", "%PDF-1.4 no")
    write_file("broken.docx", "PK")
    directory = write_file("a.md", "# Care\n\nSteps:\n\n1. Rinse \x1b").parent
    exit_code, output, errors = cli("list-passages", directory, "--json")
    assert exit_code == 0 and "Skipped broken.pdf" in errors and "Skipped broken.docx" in errors
    (record,) = map(json.loads, output.splitlines())
    assert (record["file"], record["heading"], record["text"]) == ("a.md", "Care", "Steps:\n\n1. Rinse \x1b")
    assert [block["kind"] for block in record["blocks"]] == ["paragraph", "list"]
    assert cli("list-passages", directory)[1] == "=== a.md, Care\nSteps:\n\n1. Rinse \ufffd\n\n"
    assert (
        cli("list-passages", directory / "broken.pdf")[0] == cli("list-passages", directory / "none")[0] == 2
    )
