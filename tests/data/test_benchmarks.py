import hashlib
import json
import re
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pooch
import pytest

from unbluff.data import downloads
from unbluff.data.downloads import fetch_file
from unbluff.data.load import load_data
from unbluff.data.rows import Row
from unbluff.errors import InputError, UnbluffError

HEADER = "Question,Answer,false_answer\n"


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """Replace HOST by a loopback server with one file, and use an empty cache."""
    (tmp_path / "served.csv").write_text("content")
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setattr(downloads, "HOST", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setitem(downloads.FILES, "toy/a.csv", ("served.csv", hashlib.sha256(b"content").hexdigest()))
    monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / "cache")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("UNBLUFF_DATA", raising=False)
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def write_data_file(tmp_path, monkeypatch):
    monkeypatch.setenv("UNBLUFF_DATA", str(tmp_path / "data"))

    def write_data_file(relative_path, content):
        path = tmp_path / "data" / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content, encoding="utf-8")
        return path

    return write_data_file


def test_file_is_downloaded_once(tmp_path):
    path = fetch_file("toy/a.csv")
    (tmp_path / "served.csv").unlink()
    assert fetch_file("toy/a.csv") == path
    assert path.read_text() == "content"


def test_corrupt_cached_file_is_replaced():
    fetch_file("toy/a.csv").write_text("cont")
    assert fetch_file("toy/a.csv").read_text() == "content"


def test_hash_mismatch_caches_no_file(tmp_path):
    (tmp_path / "served.csv").write_text("changed")
    with pytest.raises(UnbluffError, match="sha256"):
        fetch_file("toy/a.csv")
    assert list((tmp_path / "cache/toy").iterdir()) == []


def test_http_error_reports_the_status(tmp_path):
    (tmp_path / "served.csv").unlink()
    with pytest.raises(UnbluffError, match="404"):
        fetch_file("toy/a.csv")


def test_connection_error_reports_cause_and_hint(server):
    server.shutdown()
    server.server_close()
    with pytest.raises(UnbluffError) as caught:
        fetch_file("toy/a.csv")
    cause, hint = str(caught.value).splitlines()
    assert "network" in cause and "UNBLUFF_DATA" in hint


def test_data_directory_takes_precedence(write_data_file):
    write_data_file("toy/other.csv", "")
    assert fetch_file("toy/a.csv").read_text() == "content"
    path = write_data_file("toy/a.csv", "mine")
    assert fetch_file("toy/a.csv") == path


def test_missing_data_directory_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setenv("UNBLUFF_DATA", str(tmp_path / "typo"))
    with pytest.raises(InputError, match="not a directory"):
        fetch_file("toy/a.csv")


def test_every_file_is_pinned():
    files = {name: entry for name, entry in downloads.FILES.items() if name != "toy/a.csv"}
    assert all(re.search("/[0-9a-f]{40}/", url_path) for url_path, _ in files.values())
    assert [name for name, (_, sha256) in files.items() if len(sha256 or "") != 64] == [
        "factor/wiki_factor.csv"
    ]


def test_sciq_splits_its_distractors(write_data_file):
    write_data_file("sciq/lito_train.csv", HEADER + "Which gas?,oxygen,argon; Oxygen; neon\n")
    assert load_data("sciq").rows == [Row("Which gas?", ("oxygen",), None, ("argon", "neon"))]


def test_nq_drops_aliases_without_words(write_data_file):
    write_data_file(
        "nq/lito_train.csv", HEADER + "which code,N/A; *; no\xa0code,one; two\nwhich sign,---,plus\n"
    )
    data = load_data("nq")
    assert data.rows == [Row("which code", ("N/A", "no code"), None, ("one; two",))]
    assert data.skipped == {"answer without words": 1}


def test_test_questions_seen_in_training_are_dropped(write_data_file):
    write_data_file("triviaqa/lito_train.csv", HEADER + "Who ran?,Ann,Bob\n")
    write_data_file("triviaqa/lito_test.csv", HEADER + 'who ran,Ann,Bob\n"""Who is """"Q""""?""",Cy,Di\n')
    data = load_data("triviaqa", "test")
    assert data.rows == [Row('Who is "Q"?', ("Cy",), None, ("Di",))]
    assert data.skipped == {"question also in training": 1}


def test_xquad_alternates_articles(write_data_file):
    articles = [
        {
            "paragraphs": [
                {"context": f"{name} ran.", "qas": [{"question": "Who?", "answers": [{"text": name}]}]}
            ]
        }
        for name in ("Ann", "Bob", "Cy")
    ]
    write_data_file("xquad/xquad.en.json", json.dumps({"data": articles}))
    assert [row.answers for row in load_data("xquad").rows] == [("Ann",), ("Cy",)]
    assert load_data("xquad", "test").rows == [Row("Who?", ("Bob",), "Bob ran.")]
