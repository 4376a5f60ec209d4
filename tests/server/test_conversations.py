from pathlib import Path

import pytest

import unbluff

EMBEDDER = str(Path(__file__).parents[1] / "guard/format-v1/embedder")
ROWS = [{"question": f"how p{index}", "answer": f"Press button {index}."} for index in (1, 2)]


@pytest.fixture(scope="module")
def guard():
    return unbluff.fit(ROWS, docs=ROWS, embedder=EMBEDDER)


def send_chat(client, *texts, **options):
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    messages.insert(0, {"role": "system", "content": "Be brief."})
    return client.openai_client.chat.completions.create(model="bot", messages=messages, **options)


def test_earlier_messages_resolve_a_follow_up(start_server):
    client = start_server()
    completion = send_chat(client, "how p1", "Press button 1.", "And p2?")
    assert (completion.choices[0].message.content, completion.unbluff["question"]) == (
        "Press button 2.",
        "And p2?",
    )
    assert "earlier turns" in send_chat(client, "And p2?").unbluff["reason"]
    assert "greeting" in send_chat(client, "how p1", "Press button 1.", "Thanks!").unbluff["reason"]


def test_show_source_appends_the_source_to_the_content(start_server):
    client = start_server(show_source=True)
    completion = send_chat(client, "how p1")
    source_file = completion.unbluff["source"]["file"]
    assert completion.choices[0].message.content == f"Press button 1.\n\nSource: {source_file}, how p1"
    assert completion.unbluff["answer"] == "Press button 1."
    assert send_chat(client, "how p1", max_tokens=5).choices[0].message.content == "Press button 1."
    assert send_chat(client, "hello").choices[0].message.content == "I don't know."
