"""Small files that expand or nest without bound. Each is read in a subprocess with capped memory and CPU time."""

import io
import json
import subprocess
import sys
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pypdf import PdfWriter
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

from unbluff.data.load import load_data
from unbluff.data.rows import Row
from unbluff.data.tables import header_detection
from unbluff.documents import read_documents
from unbluff.errors import InputError

# Imports once, then forks for each path on standard input, and prints one JSON line with the outcome.
READER_SCRIPT = """
import json, os, re, resource, sys
from pathlib import Path
import openpyxl, pandas, pyarrow.compute, pyarrow.parquet
from unbluff.documents import read_documents
from unbluff.documents.parsers.formats import PARSERS
from unbluff.data.load import load_data
from unbluff.data.tables.files import read_table, write_table
from unbluff.errors import InputError

def read_memory_bytes(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

def read_texts(path):
    read_documents(path)  # chunking must stay within the limits too, but it merges duplicates
    return (e.text for e in PARSERS[path.suffix](path.read_bytes()).elements if e.kind != 'heading')

def read_file(path):
    if path.suffix in (".html", ".md", ".mdx", ".rst", ".pdf"):
        return f"words: {sum(text.count('word') for text in read_texts(path))}."
    write_table(f"{path}.csv", [{"question": row.question} for row in load_data(path).rows])
    return f"rows: {len(read_table(f'{path}.csv', ['question'], unescape=True))}."

for line in sys.stdin:
    if os.fork() == 0:
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
        resource.setrlimit(resource.RLIMIT_DATA, (read_memory_bytes("VmData") + 2 * 2**30,) * 2)
        pyarrow.set_cpu_count(1)
        initial_bytes = read_memory_bytes("VmRSS")
        try:
            message = read_file(Path(line.strip()))
        except Exception as error:
            message = str(error) if isinstance(error, InputError) else type(error).__name__
        print(json.dumps([message, read_memory_bytes("VmHWM") - initial_bytes]), flush=True)
        os._exit(0)
    if status := os.wait()[1]:
        print(json.dumps([f"killed, wait status {status}", 0]), flush=True)
"""
MAX_ADDED_MEMORY_BYTES = 400_000_000
LONG_TEXT = "word " * 20_000


def build_parquet(columns, **options):
    buffer = io.BytesIO()
    pq.write_table(pa.table(columns), buffer, compression="zstd", store_schema=False, **options)
    return buffer.getvalue()


def repeat_value(value, count, value_type=None):
    return pa.DictionaryArray.from_arrays(pa.repeat(0, count), pa.array([value], value_type))


def wrap_in_list(values):
    return pa.ListArray.from_arrays([0, len(values)], values)


def build_delta_parquet(is_nested):
    values = pa.repeat(LONG_TEXT, 1100)
    path, column = ("question.list.element", wrap_in_list(values)) if is_nested else ("question", values)
    return build_parquet(
        {"question": column}, use_dictionary=False, column_encoding={path: "DELTA_BYTE_ARRAY"}
    )


def build_workbook(rows_xml, trailing_xml="", dimension="A1"):
    """Return a workbook whose sheet has a header row followed by `rows_xml`."""
    template, output = io.BytesIO(), io.BytesIO()
    openpyxl.Workbook().save(template)
    sheet_xml = (
        f'<worksheet xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"><dimension ref="{dimension}"/>'
        f"<sheetData>{build_row('question', 'answer')}{rows_xml}</sheetData>{trailing_xml}</worksheet>"
    )
    with zipfile.ZipFile(template) as source, zipfile.ZipFile(output, "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            target.writestr(name, sheet_xml if name.endswith("sheet1.xml") else source.read(name))
    return output.getvalue()


def build_row(*texts):
    return "<row>" + "".join(f'<c t="inlineStr"><is><t>{text}</t></is></c>' for text in texts) + "</row>"


def build_merged_range(reference):
    return f'<mergeCells><mergeCell ref="{reference}"/></mergeCells>'


def build_pdf(text_operator_count, page_count=1, form_invocation_count=0):
    """Return a PDF whose pages share one compressed stream, directly or as a form."""

    def build_dictionary(**entries):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})

    def add_stream(data, **entries):
        stream = DecodedStreamObject()
        stream.set_data(data)
        stream.update(build_dictionary(**entries))
        return writer._add_object(stream.flate_encode())

    writer, output = PdfWriter(), io.BytesIO()
    font = build_dictionary(Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    text = add_stream(
        b"BT /F 9 Tf " + b"(word ) Tj " * text_operator_count + b"ET", Subtype=NameObject("/Form")
    )
    resources = build_dictionary(Font=build_dictionary(F=font), XObject=build_dictionary(X=text))
    contents = add_stream(b"/X Do " * form_invocation_count) if form_invocation_count else text
    for _ in range(page_count):
        writer.add_blank_page(200, 200).update(build_dictionary(Resources=resources, Contents=contents))
    writer.write(output)
    return output.getvalue()


def build_nested_record(depth, opening="[", closing="]"):
    return f'{{"question": "Why?", "answer": {opening * depth}"x"{closing * depth}}}\n'


CASES = {
    "dictionary.parquet": (lambda: build_parquet({"question": repeat_value(LONG_TEXT, 100_000)}), "100 MB"),
    "list.parquet": (
        lambda: build_parquet({"question": wrap_in_list(repeat_value(LONG_TEXT, 100_000))}),
        "100 MB",
    ),
    "struct.parquet": (
        lambda: build_parquet(
            {"answer": pa.StructArray.from_arrays([repeat_value(LONG_TEXT, 100_000)], ["text"])}
        ),
        "100 MB",
    ),
    "fixed_length.parquet": (
        lambda: build_parquet({"question": pa.repeat(pa.scalar(b"x" * 1000, pa.binary(1000)), 110_000)}),
        "100 MB",
    ),
    "delta.parquet": (lambda: build_delta_parquet(is_nested=False), "100 MB"),
    "delta_list.parquet": (lambda: build_delta_parquet(is_nested=True), "100 MB"),
    "run_length.parquet": (
        lambda: build_parquet({"question": wrap_in_list(pa.repeat(True, 20_000_000))}),
        "10,000,000 cells",
    ),
    "rows.xlsx": (
        lambda: build_workbook(("<row>" + "<c><v>1</v></c>" * 2 + "</row>") * 2_000_000),
        "200,000 rows",
    ),
    "wide.xlsx": (
        lambda: build_workbook(
            "<row>" + "<c/>" * 16_000 + "</row>" + ("<row>" + "<c/>" * 40 + "</row>") * 100_000
        ),
        "5,000,000 cells",
    ),
    "merged.xlsx": (lambda: build_workbook("", build_merged_range("A2:XFD1048576")), "5,000,000 cells"),
    "merged_text.xlsx": (
        lambda: build_workbook(
            build_row("Why?", LONG_TEXT) + "<row/>" * 100_000, build_merged_range("B2:B100000")
        ),
        "100 MB",
    ),
    "hyperlink.xlsx": (
        lambda: build_workbook(
            build_row("Why?", "So."),
            '<hyperlinks><hyperlink ref="A1:XFD1048576" location="A1"/></hyperlinks>',
        ),
        "rows: 1.",
    ),
    "distinct_keys.jsonl": (lambda: "".join(f'{{"k{i}": 1}}\n' for i in range(50_000)), "10,000,000 cells"),
    "wide.csv": (
        lambda: "question,answer" + ",x" * 50_000 + "\n" + "Why?,So.\n" * 50_000,
        "10,000,000 cells",
    ),
    "line_breaks.csv": (lambda: 'question,answer\n"Why' + "\n" * 300_000 + '?",So.\n', "rows: 1."),
    "digits.csv": (lambda: f"question,answer,{'1' * 300_000}x\nWhy?,So.\n", "rows: 1."),
    "empty_lines.txt": (lambda: "Why?" + "\n" * 10_000_000, "1,000,000 lines"),
    "unclosed.html": (lambda: "<b>word " * 50_000, "words: 50000."),
    "unclosed_blocks.html": (lambda: "<div><span>word<br></i>" * 40_000, "words: 40000."),
    "cells.html": (lambda: "<table><tr>" + "<td>word</td>" * 50_000, "words: 50000."),
    "long_heading.html": (
        lambda: f"<h1>{LONG_TEXT * 10}</h1>" + "<h2>x</h2><p>word</p>" * 30_000,
        "words: 30000.",
    ),
    "unterminated.html": (lambda: "word" + "<a b='" * 200_000, "words: 1."),
    "too_deep.html": (lambda: "<b>" * 5_000_000, "100,000 HTML tags"),
    "unclosed.md": (lambda: "<b>word " * 30_000, "words: 30000."),
    "references.md": (lambda: f"[word]: {'x' * 100_000}\n\n" + "[word] ![word] " * 20_000, "words: 20000."),
    "front_matter.md": (lambda: "---\nword" + ":" * 200_000, "words: 1."),
    "tables.md": (
        lambda: ("a|" * 250 + "\n" + "-|" * 250 + "\n" + "x\n" * 250 + "\n") * 200,
        "250,000 paragraphs",
    ),
    "spans.html": (
        lambda: "<table>" + "<tr><td rowspan=0 colspan=1000>word<td>x" * 20_000,
        "merged table cells",
    ),
    "nested_lists.html": (lambda: "<ul><li>word" * 30_000, "words: 30000."),
    "styles.html": (lambda: "word<style>" + "a{/*" * 100_000, "words: 1."),
    "wide_header.html": (
        lambda: f"<table><tr><th>{'x ' * 200_000}<th>x" + "<tr><td>word<td>x" * 20_000,
        "words: 20000.",
    ),
    "components.mdx": (lambda: "word " + "<A b={{ {/ ={ `" * 20_000, "words: 1."),
    "extensions.md": (
        lambda: "word\n\n" + "".join(x * 30_000 + "\n\n" for x in ("{:", "==a ", "++a-", "){.", "{ref}`")),
        "words: 1.",
    ),
    "list.rst": (lambda: "- word\n" * 200_000, "70,000 lines"),
    "inline.rst": (lambda: "word *a " * 50_000, "10,000 in one paragraph"),
    "nested.rst": (lambda: "".join(f"{' ' * depth}word\n\n" for depth in range(1000)), "nested too deeply"),
    "substitutions.rst": (
        lambda: (
            "word |s9|\n\n.. |s0| replace:: x\n"
            + "".join(f".. |s{n + 1}| replace:: {f'|s{n}| ' * 10}\n" for n in range(30))
        ),
        "words: 1.",
    ),
    "long_page.pdf": (lambda: build_pdf(50_000), "words: 50000."),
    "long_text.pdf": (lambda: build_pdf(600_000), "page 1 has more than 1 MB of text"),
    "compressed.pdf": (lambda: build_pdf(5_000_000), "page 1 has more than 10 MB"),
    "shared_stream.pdf": (lambda: build_pdf(100_000, page_count=1000), "200 MB"),
    "shared_form.pdf": (lambda: build_pdf(100_000, form_invocation_count=1000), "page 1 has more than 10 MB"),
}


@pytest.fixture(scope="module")
def reader_process():
    command = [sys.executable, "-c", READER_SCRIPT]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield process


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak resident size from /proc")
@pytest.mark.parametrize("name", CASES)
def test_file_is_read_or_rejected_within_resource_limits(reader_process, tmp_path, name):
    build_content, expected = CASES[name]
    content = build_content()
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    print(tmp_path / name, file=reader_process.stdin, flush=True)
    message, added_bytes = json.loads(reader_process.stdout.readline())
    assert expected in message
    assert added_bytes < MAX_ADDED_MEMORY_BYTES


@pytest.mark.parametrize("depth", [101, 900, 5000, 1_000_000])
@pytest.mark.parametrize("brackets", [("[", "]"), ('{"text": ', "}")], ids=["list", "object"])
@pytest.mark.parametrize("line_count", [1, 2], ids=["json", "jsonl"])
def test_deeply_nested_json_is_rejected(tmp_path, depth, brackets, line_count):
    (tmp_path / "deep.json").write_text(build_nested_record(depth, *brackets) * line_count)
    with pytest.raises(InputError, match="more than 100 levels"):
        load_data(tmp_path / "deep.json")


def test_json_at_the_nesting_limit_is_read(tmp_path):
    (tmp_path / "deep.json").write_text(build_nested_record(100))
    assert load_data(tmp_path / "deep.json").rows == [Row("Why?", ("x",))]


def test_cyclic_cell_is_rejected():
    cell = []
    cell += [cell, cell]
    with pytest.raises(InputError, match=r"record 1: .*more than 100 levels"):
        load_data([{"question": "Why?", "answer": cell}])


def test_brackets_in_a_csv_cell_are_text(tmp_path):
    brackets = "[" * 5000 + "]" * 5000
    (tmp_path / "deep.csv").write_text(f"question,answer\nWhy?,{brackets}\n")
    assert load_data(tmp_path / "deep.csv").rows == [Row("Why?", (brackets,))]


def test_shared_squad_passage_counts_once_per_question(monkeypatch):
    monkeypatch.setattr(header_detection, "MAX_CHARACTERS", 5 * len(LONG_TEXT))
    questions = [{"question": f"Why {index}?", "answers": ["So."]} for index in range(6)]
    with pytest.raises(InputError, match="500,000 characters"):
        load_data([{"paragraphs": [{"context": LONG_TEXT, "qas": questions}]}])


@pytest.mark.parametrize("encoding", [None, "PLAIN", "DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"])
def test_parquet_encodings_and_column_types_are_read(tmp_path, encoding):
    table = pa.table(
        {
            "question": pa.array(["Who?", "Why?", "How?"], pa.large_string()),
            "answers": [
                {"text": ["Ann"], "start": [0]},
                {"text": [], "start": []},
                {"text": ["So"], "start": [1]},
            ],
            "context": pa.array(["Text.", None, "Text."], pa.string_view()),
            "category": pa.array(["a", "b", "a"]).dictionary_encode(),
            "tags": pa.array([[("key", "value")], [], None], pa.map_(pa.string(), pa.string())),
            "extra": pa.array(["{}", "[]", None], pa.json_()),
            "pair": pa.array([["a", "b"]] * 3, pa.list_(pa.string(), 2)),
            "empty": pa.nulls(3, pa.string()),
        }
    )
    encodings = dict.fromkeys(["question", "answers.text.list.element"], encoding)
    options = {"use_dictionary": False, "column_encoding": encodings} if encoding else {}
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=2, **options)
    expected = {Row("Who?", ("Ann",), "Text."), Row("Why?"), Row("How?", ("So",), "Text.")}
    assert set(load_data(tmp_path / "a.parquet").rows) == expected


@pytest.mark.parametrize("dimension", ["A1", "A1:XFD1048576"])
def test_declared_sheet_dimension_is_ignored(tmp_path, dimension):
    (tmp_path / "a.xlsx").write_bytes(build_workbook(build_row("Why?", "So."), dimension=dimension))
    assert load_data(tmp_path / "a.xlsx").rows == [Row("Why?", ("So.",))]


def test_unclosed_table_cells_are_separated(tmp_path):
    (tmp_path / "a.html").write_text("<table><tr><th>Part<th>Volts<tr><td>Motor<td>5</table>")
    assert [passage.text for passage in read_documents(tmp_path / "a.html").passages] == [
        "Part | Volts\nMotor | 5"
    ]
