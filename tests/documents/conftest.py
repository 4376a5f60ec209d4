import pytest

from unbluff.documents import read_documents


@pytest.fixture
def write_file(tmp_path):
    def write_content(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_content


@pytest.fixture
def parse_passages(write_file):
    return lambda name, content: read_documents(write_file(name, content)).passages


@pytest.fixture
def parse_blocks(parse_passages):
    """Return the text of every block of a file."""
    return lambda *arguments: [block.text for p in parse_passages(*arguments) for block in p.blocks]
