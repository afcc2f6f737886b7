"""This module reads the files that `preheat warm` sends: saved request bodies, and system prompts."""

import codecs
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Literal, get_args

import click

from preheat.cli.client import Json

Api = Literal["chat/completions", "completions", "responses", "messages"]
"""An API is named by its path under /v1/."""
APIS: tuple[Api, ...] = get_args(Api)

_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_START_OF_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
_QUESTION = {"role": "user", "content": "?"}  # many templates refuse a conversation that has no user's message
_ANTHROPIC_FIELDS = ("system", "stop_sequences", "output_config", "context_management")
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "redacted_thinking", "image", "document")


@dataclass(frozen=True)
class SavedRequest:
    """This is one request to warm the cache with. `label` names its file, and its place there if there are several."""

    label: str
    api: Api
    body: Json
    trimmed_body: Json | None = None
    """For a text file, this has the prompt without the space around it, which many applications strip."""
    note: str | None = None
    """The user should know this of how the file was read."""


@dataclass(frozen=True)
class Unreadable:
    """This is a file, or a part of one, that holds no request."""

    label: str
    reason: str


def read_requests(path: str, api: Api | None, *, is_text: bool) -> Iterator[SavedRequest | Unreadable]:
    """Yields a file's requests. The path `-` is standard input. With no `api`, each body's own is recognized."""
    try:
        with click.open_file(path, "rb") as file:
            data = file.read()
        # Windows editors and shells start a file with a byte order mark, and some write UTF-16.
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except OSError as error:
        yield Unreadable(path, f"{error.strerror}.")
        return
    except UnicodeDecodeError as error:
        yield Unreadable(path, f"It is not UTF-8, at byte {error.start}. Save it as UTF-8.")
        return

    is_named_json = PurePath(path).suffix.lower() in (".json", *_JSON_LINES_SUFFIXES)
    if not text.strip():
        yield Unreadable(path, "It is empty.")
    elif "\0" in text:
        yield Unreadable(path, "It holds NUL characters, so it is not text. Save it as UTF-8.")
    elif not is_text and (is_named_json or _START_OF_JSON.match(text)):
        yield from _read_json(path, text, api)
    else:
        yield _system_prompt(path, text, api or "chat/completions")


def _read_json(path: str, text: str, api: Api | None) -> Iterator[SavedRequest | Unreadable]:
    """Reads one body, a list of them, or JSON Lines. A bad line loses none of the others."""
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        is_first_line_whole = error.msg == "Extra data" and "\n" not in text[: error.pos].strip()
        if is_first_line_whole or PurePath(path).suffix.lower() in _JSON_LINES_SUFFIXES:
            yield from _read_json_lines(path, text, api)
        else:
            yield Unreadable(path, f"It is not valid JSON: {error}. If it is a system prompt, pass --text.")
        return
    except RecursionError:
        yield Unreadable(path, "Its JSON is nested too deeply.")
        return
    if isinstance(value, list) and value:
        for index, item in enumerate(value):
            yield _saved_body(f"{path}[{index}]", item, api)
    else:
        yield _saved_body(path, value, api)


def _read_json_lines(path: str, text: str, api: Api | None) -> Iterator[SavedRequest | Unreadable]:
    # `str.splitlines` would also split at U+2028, which a JSON string may hold.
    for number, line in enumerate(re.split(r"\r\n?|\n", text), start=1):
        label = f"{path}:{number}"
        try:
            if line.strip():
                yield _saved_body(label, json.loads(line), api)
        except json.JSONDecodeError as error:
            yield Unreadable(label, f"It is not valid JSON: {error.msg}: column {error.colno}.")
        except RecursionError:
            yield Unreadable(label, "Its JSON is nested too deeply.")


def _saved_body(label: str, value: object, api: Api | None) -> SavedRequest | Unreadable:
    if isinstance(value, dict):
        body = value.get("body") or value.get("params") or value  # OpenAI's and Anthropic's batch files wrap a body
        if isinstance(body, dict) and (recognized_api := _recognize_api(body)):
            return SavedRequest(label, api or recognized_api, body)
    return Unreadable(label, "It is not a request's body, which is an object with `messages`, `input` or `prompt`.")


def _recognize_api(body: Json) -> Api | None:
    if body.get("messages") is not None:
        return "messages" if _is_anthropic(body) else "chat/completions"
    if body.get("input") is not None or body.get("instructions") is not None:
        return "responses"
    return "completions" if body.get("prompt") is not None else None


def _is_anthropic(body: Json) -> bool:
    """Says whether a body has something that only Anthropic's API has. Without that, both APIs read it alike."""
    blocks = [block for message in _objects(body["messages"]) for block in _objects(message.get("content"))]
    thinking = body.get("thinking")
    return (
        any(field in body for field in _ANTHROPIC_FIELDS)
        or (isinstance(thinking, dict) and "budget_tokens" in thinking)
        or any("input_schema" in tool for tool in _objects(body.get("tools")))
        or any(block.get("type") in _ANTHROPIC_BLOCKS or "signature" in block for block in blocks)
    )


def _objects(value: object) -> list[Json]:
    """Returns the objects in what should be a list of them. It is for the server to refuse anything else."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _system_prompt(path: str, text: str, api: Api) -> SavedRequest:
    prompt = re.sub(r"\r\n?", "\n", text)
    note = None if prompt == text else "Its lines were sent with LF. If your application keeps CRLF, save a request."
    trimmed_body = None if prompt == prompt.strip() else _body_with_system_prompt(prompt.strip(), api)
    return SavedRequest(path, api, _body_with_system_prompt(prompt, api), trimmed_body, note)


def _body_with_system_prompt(prompt: str, api: Api) -> Json:
    match api:
        case "chat/completions":
            return {"messages": [{"role": "system", "content": prompt}, _QUESTION]}
        case "responses":
            return {"instructions": prompt, "input": [_QUESTION]}
        case "messages":
            return {"system": prompt, "messages": [_QUESTION]}
        case "completions":
            return {"prompt": prompt}
