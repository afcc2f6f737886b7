"""Tests how `preheat warm` reads its files."""

import json

import pytest

from preheat.cli.saved_requests import SavedRequest, Unreadable, read_requests
from tests.support.chat import user

CHAT = {"messages": user("Grüße\u2028aus Köln")}
LINE = json.dumps(CHAT, ensure_ascii=False)


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Returns a function that saves a file, and returns what is read from it."""
    monkeypatch.chdir(tmp_path)

    def save_and_read(name, content, *, api=None, is_text=False):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_requests(name, api, is_text=is_text))

    return save_and_read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_is_read_alike_however_it_was_saved(read, encoding, newline):
    def saved(text):
        return text.replace("\n", newline).encode(encoding)

    assert [entry.body for entry in read("a.json", saved(json.dumps(CHAT, indent=2)))] == [CHAT]
    assert [entry.body for entry in read("a.json", saved(json.dumps([CHAT, CHAT], indent=2)))] == [CHAT, CHAT]
    assert [entry.body for entry in read("no-suffix", saved(f"{LINE}\n\n{LINE}\n"))] == [CHAT, CHAT]
    [prompt] = read("a.txt", saved("Sei höflich.\nBe brief.\n"))
    assert prompt.body["messages"][0] == {"role": "system", "content": "Sei höflich.\nBe brief.\n"}
    assert (prompt.note is not None) == (newline == "\r\n")


@pytest.mark.parametrize(
    ("body", "api"),
    [
        (CHAT, "chat/completions"),
        (CHAT | {"tools": [{"type": "function", "function": {"name": "f"}}]}, "chat/completions"),
        ({"prompt": [1, 2]}, "completions"),
        ({"input": "Hello", "prompt": {"id": "template"}}, "responses"),
        (CHAT | {"system": "Be brief."}, "messages"),
        (CHAT | {"tools": [{"name": "f", "input_schema": {}}]}, "messages"),
        ({"messages": user([{"type": "tool_result", "tool_use_id": "1"}])}, "messages"),
    ],
)
def test_a_bodys_api_is_recognized_in_a_batch_file_too(read, body, api):
    for saved in (body, {"custom_id": "1", "body": body}, {"custom_id": "1", "params": body}):
        assert read("a.json", json.dumps(saved)) == [SavedRequest("a.json", api, body)]


def test_a_bad_line_is_named_and_the_others_are_kept(read):
    entries = read("a.jsonl", f'{{"messages": \n{LINE}\n[]\n{"[" * 100_000}\n{LINE}')
    assert [(entry.label, isinstance(entry, Unreadable)) for entry in entries] == [
        ("a.jsonl:1", True),
        ("a.jsonl:2", False),
        ("a.jsonl:3", True),
        ("a.jsonl:4", True),
        ("a.jsonl:5", False),
    ]


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("a.json", "{'messages': []}", "line 1 column 2"),
        ("a.txt", '{"messages": [],}', "not valid JSON"),
        ("a.json", '{"choices": []}', "not a request's body"),
        ("a.json", "[]", "not a request's body"),
        ("a.txt", " \n", "empty"),
        ("a.txt", "Grüße".encode("cp1252"), "not UTF-8, at byte 2"),
        ("a.txt", "Hello".encode("utf-16-le"), "NUL"),
    ],
)
def test_a_file_that_holds_no_request_is_never_sent_as_a_prompt(read, name, content, reason):
    [entry] = read(name, content)
    assert reason in entry.reason


def test_a_prompt_may_start_with_a_bracket_and_may_be_json_if_the_user_says_so(read):
    for text, is_text in [("{{name}} is your name.", False), ("[Role] A poet.", False), (LINE, True)]:
        [entry] = read("a.txt", text, api="responses", is_text=is_text)
        assert entry.body["instructions"] == text
