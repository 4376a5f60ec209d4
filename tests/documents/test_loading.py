import pickle
import sys
from pathlib import Path

import pytest

from unbluff import Columns, InputError, UnbluffError
from unbluff.data.judge import contains_gold_answer
from unbluff.data.load import load_data
from unbluff.documents import Index, Passage, read_documents

EXAMPLE = Path(__file__).parents[2] / "examples/lanternfish"


def write_and_parse(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_documents(tmp_path / name)


def list_sections(documents):
    return [(passage.heading, passage.text) for passage in documents.passages]


def test_markdown_is_split_along_headings(tmp_path):
    text = (
        "---\ntitle: x\n---\n# Lamp\n\nIt is *very*\n[bright](b.md).\n\n## Use\n\n- Press\n- Wait\n\n"
        "```\n# no heading\n```\n\nPump\n====\n\n| Part | Volts |\n|-|-|\n| Motor | 5 |\n"
    )
    assert list_sections(write_and_parse(tmp_path, "a.md", text)) == [
        ("Lamp", "It is very bright."),
        ("Lamp > Use", "- Press\n- Wait\n\n```\n# no heading\n```"),
        ("Pump", "Part | Volts\nMotor | 5"),
    ]


def test_html_keeps_only_rendered_content(tmp_path):
    page = (
        "<!doctype html><title>T</title><nav>Home</nav><script>x()</script><!-- note -->"
        "<h1>Caf&eacute; <b>mode</b></h1><div>Hot<br>water<p>Un<i>plug</i> it.</p></div>"
    )
    assert list_sections(write_and_parse(tmp_path, "a.html", page)) == [
        ("Café mode", "Hot water\n\nUnplug it.")
    ]


def test_directory_gives_relative_paths_and_skips_non_documents(tmp_path):
    docs = tmp_path / "docs"
    files = {"b/c.txt": "Kept.", "copy.md": "Kept.", ".git/d.md": "Hidden.", "e.csv": "q,a\n1,2", "f.md": ""}
    for name, text in {**files, "questions.txt": "Why?", "../private.md": "Private."}.items():
        (docs / name).parent.mkdir(parents=True, exist_ok=True)
        (docs / name).write_text(text)
    (docs / "link.md").symlink_to(tmp_path / "private.md")
    (docs / "up").symlink_to(tmp_path)
    assert read_documents(docs, questions=docs / "questions.txt").passages == [
        Passage("b/c.txt", "", "Kept.", title="c"),
        Passage("copy.md", "", "Kept.", title="copy"),
    ]


def test_tables_are_passages_or_a_faq(tmp_path):
    table = write_and_parse(tmp_path, "a.csv", "Title,Text\nLamp,It is bright.\n")
    assert (table.is_faq, list_sections(table)) == (False, [("Lamp", "It is bright.")])
    faq = write_and_parse(tmp_path, "b.csv", 'question,answer\nHow?,"Press.\nWait."\nWho?,unanswerable\n')
    assert (faq.is_faq, list_sections(faq)) == (True, [("How?", "Press.\nWait."), ("Who?", "")])
    assert read_documents([{"x": "How?", "y": "So."}], Columns("x", "y")).is_faq
    assert read_documents(tmp_path / "b.csv", Columns("x", "y")).is_faq
    assert list_sections(read_documents(["One.", "Two."])) == [("", "One."), ("", "Two.")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.md", "# Only a title", "no text"),
        ("a.pdf", "%PDF-1.4 no", "damaged"),
        ("a.csv", "x,y\n1,2", "a column"),
    ],
)
def test_unusable_documents_are_named(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"(?s){name}.*{message}"):
        write_and_parse(tmp_path, name, content)


def test_example_answers_are_retrieved():
    index = Index.from_documents(read_documents(EXAMPLE / "manual"), "none")
    rows = [row for row in load_data(EXAMPLE / "questions.csv").rows if row.answers]
    retrieved = [
        [index.passages[hit.passage_index].text for hit in index.search_passages(row.question, 3)]
        for row in rows
    ]
    assert sum(
        contains_gold_answer(" ".join(texts), row.answers) for row, texts in zip(rows, retrieved)
    ) > 0.9 * len(rows)


def test_search_excludes_passages_and_round_trips():
    index = Index.from_documents(
        read_documents(["red lamps glow", "a lamp", "pumps hum", "fans spin"]), "none"
    )
    hits = index.search_passages("glowing lamp?", 2)
    assert [hit.passage_index for hit in hits] == [0, 1]
    assert index.search_passages("glowing lamp?", 1) == hits[:1]
    assert index.search_passages("glowing lamp?", 1, excluded=[0])[0].passage_index == 1
    assert list(index.search_passages("the ???", 1)[0].features.values()) == [0] * 5
    for copy in (Index.from_state(*index.get_state()), pickle.loads(pickle.dumps(index))):
        assert copy.search_passages("glowing lamp?", 2) == hits


def test_missing_extra_is_reported(monkeypatch):
    monkeypatch.setitem(sys.modules, "bm25s", None)
    with pytest.raises(UnbluffError, match=r"\.\[docs\]"):
        Index.from_documents(read_documents(["One."]), "none")
