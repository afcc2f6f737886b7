"""The content blocks of Anthropic's messages, and their conversion into the messages that a chat template expects."""

import base64
import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from preheat.api.openai.content import (
    MAX_PARTS,
    UNREADABLE_RESULT,
    as_parts,
    media_part,
    read_arguments,
    with_final_breakpoint,
)
from preheat.api.openai.fields import FAIL_FAST, BreakpointHolder, missing
from preheat.chat import Message, Role, Source, TextPart, Tool, ToolCall
from preheat.errors import InvalidRequest
from preheat.text.messages import join_messages

DEFAULT_TTL_SECONDS = 5 * 60.0

_BILLING_LINE_START = "x-anthropic-billing-header:"
_SIGNATURE_PREFIX = "preheat:"
_ERROR_WORD_CHARACTERS = 32  # a failed tool's result that says "error" this early needs no label


class Block(BreakpointHolder):
    """A block holds text, an image, a document, the assistant's thinking, a tool call, or a tool's result."""

    type: str = "text"
    text: str | None = None
    source_: Any = Field(None, alias="source")
    citations: Any = None
    title: str = ""
    context: str = ""
    thinking: str = ""
    signature: str = ""
    id: str = ""
    name: str | None = None
    input: Any = None
    tool_use_id: str = ""
    content: "Blocks" = Field(default_factory=list, json_schema_extra={"default": []})  # a default list is slow to copy
    is_error: bool = False
    tool_name: str = ""


Blocks = Annotated[
    list[Block],
    FAIL_FAST,
    Field(max_length=MAX_PARTS),
    BeforeValidator(as_parts, json_schema_input_type=str | list[Block]),
]
"""Content that is a plain string becomes one block with an empty type, which says that its JSON path has no index."""
Block.model_rebuild()


def signature_for(hidden_thinking: str) -> str:
    """Returns a thinking block's signature. It carries any thinking that the block omits, for the client to replay."""
    return _SIGNATURE_PREFIX + base64.b64encode(hidden_thinking.encode()).decode()


def _hidden_thinking(signature: str) -> str:
    if signature.startswith(_SIGNATURE_PREFIX):
        with suppress(ValueError):
            return base64.b64decode(signature.removeprefix(_SIGNATURE_PREFIX)).decode()
    return ""


class BlockReader:
    """Converts the turns of one request. Each block becomes a message, and those of a turn are then joined."""

    def __init__(self, media: Collection[str], deferred_tools: Mapping[str, Tool]) -> None:
        """`media` lists the types of part besides text that the model reads.

        `deferred_tools` are left out of the prompt, until a reference to one stands for its definition.
        """
        self.skipped: list[str] = []
        """These are the JSON paths of the blocks that the model does not get."""
        self.referred_tools: dict[str, Tool] = {}
        self._media = media
        self._deferred_tools = deferred_tools

    def read_system(self, blocks: Sequence[Block]) -> list[Message]:
        """Leaves out the line that Claude Code adds for billing, since it may differ in every request."""
        pieces = []
        for block_path, block in _with_paths(blocks, "system"):
            piece = self._read_content("system", block, block_path)
            if piece.content.startswith(_BILLING_LINE_START):
                self.skipped.append(block_path)
                piece = _without_first_line(piece)
            if piece.content:
                pieces.append(piece)
        return [join_messages(pieces, "\n")] if pieces else []

    def read_turn(self, role: Role, blocks: Sequence[Block], json_path: str) -> list[Message]:
        """Returns a message for each tool result in a turn, and then one for all the rest of it."""
        results: list[Message] = []
        pieces: list[Message] = []
        for block_path, block in _with_paths(blocks, json_path):
            if role == "user" and block.type == "tool_result":
                result, images = self._read_result(block, block_path)
                results.append(result)
                pieces += images
            elif role == "assistant" and block.type == "tool_use":
                pieces.append(_read_call(block, block_path))
            elif role == "assistant" and block.type in ("thinking", "redacted_thinking"):
                reasoning = block.thinking or _hidden_thinking(block.signature)
                if not reasoning and not block.signature.startswith(_SIGNATURE_PREFIX):  # only its author can read it
                    self.skipped.append(block_path)
                pieces.append(Message(role, "", reasoning=reasoning or None))
            else:
                pieces.append(self._read_content(role, block, block_path))
        if results and not pieces:
            return results
        return [*results, join_messages(pieces or [Message(role, "")], "\n")]

    def _read_result(self, block: Block, json_path: str) -> tuple[Message, list[Message]]:
        """Returns a tool's result, and its images. Those go into a user message, as few templates take them here."""
        texts: list[Message] = []
        images: list[Message] = []
        for inner_path, inner in _with_paths(block.content, f"{json_path}.content"):
            is_file = inner.type == "document" and not self._read_document("tool", inner.source_, inner_path)
            if inner.type == "image" and "image_url" in self._media:
                images.append(self._read_content("user", inner, inner_path))
            elif inner.type == "image" or is_file:
                self.skipped.append(inner_path)
                texts.append(Message("tool", UNREADABLE_RESULT))
            else:
                texts.append(self._read_content("tool", inner, inner_path))
        result = join_messages(texts or [Message("tool", "")], "\n")
        if block.is_error and "error" not in result.content[:_ERROR_WORD_CHARACTERS].lower():
            result = join_messages([Message("tool", "Error:"), result], " ")
        result = Message("tool", result.content, tool_call_id=block.tool_use_id, text_parts=result.text_parts)
        return with_final_breakpoint(result, block.source(json_path, DEFAULT_TTL_SECONDS)), images

    def _read_content(self, role: Role, block: Block, json_path: str) -> Message:
        """Converts a block that may stand in any turn, and refuses one that the model cannot read."""
        if block.type in ("", "text"):
            if block.text is None:
                raise missing(f"{json_path}.text")
            text_path = f"{json_path}.text" if block.type else json_path
            return _text_message(role, block.text, block.source(text_path, DEFAULT_TTL_SECONDS))
        source = block.source(json_path, DEFAULT_TTL_SECONDS)
        if block.type == "image" and "image_url" in self._media:
            return Message(role, "", parts=(media_part("image_url", _image_url(block.source_), json_path),))
        if isinstance(block.citations, dict) and block.citations.get("enabled"):
            self.skipped.append(f"{json_path}.citations")
        if block.type == "tool_reference":
            return _text_message(role, self._refer_to(block.tool_name), source)
        if block.type == "search_result":
            content = self._read_texts(role, block.content, f"{json_path}.content")
            return _text_message(role, _join_lines(block.title, str(block.source_ or ""), content), source)
        if block.type == "document" and (content := self._read_document(role, block.source_, f"{json_path}.source")):
            return _text_message(role, _join_lines(block.title, block.context, content), source)
        kind = "a document that is not text" if block.type == "document" else f"of type {block.type[:40]!r}"
        message = f"{json_path} is {kind}, which this model cannot read in a message of the role {role}."
        raise InvalidRequest(message, code="unsupported_content", param=json_path)

    def _read_document(self, role: Role, source: Any, json_path: str) -> str:
        """Returns the text of a document's source, which is empty if that is a PDF, a URL or a file's id."""
        match source:
            case {"type": "text", "data": str(text)}:
                return text
            case {"type": "content", "content": content}:
                return self._read_texts(role, Block.read({"content": content}).content, f"{json_path}.content")
        return ""

    def _read_texts(self, role: Role, blocks: Sequence[Block], json_path: str) -> str:
        """Joins the blocks inside a document or a search result, which must all be text."""
        text_reader = BlockReader(media=(), deferred_tools={})
        pieces = (text_reader._read_content(role, block, path) for path, block in _with_paths(blocks, json_path))
        return "\n".join(piece.content for piece in pieces)

    def _refer_to(self, name: str) -> str:
        """Returns a deferred tool's definition the first time, so that finding a tool leaves the prefix as it was."""
        if name not in self._deferred_tools or name in self.referred_tools:
            return f"The tool {name} is available."
        tool = self.referred_tools[name] = self._deferred_tools[name]
        return f"This tool is now available: {json.dumps(tool.definition, ensure_ascii=False)}"


def _with_paths(blocks: Sequence[Block], json_path: str) -> list[tuple[str, Block]]:
    return [(f"{json_path}[{index}]" if block.type else json_path, block) for index, block in enumerate(blocks)]


def _text_message(role: Role, text: str, source: Source) -> Message:
    return Message(role, text, text_parts=(TextPart(0, len(text), source),))


def _without_first_line(message: Message) -> Message:
    rest = message.content.partition("\n")[2]
    source = replace(message.text_parts[0].source, offset=len(message.content) - len(rest))
    return _text_message(message.role, rest, source)


def _join_lines(*texts: str) -> str:
    return "\n".join(text for text in texts if text)


def _read_call(block: Block, json_path: str) -> Message:
    if block.name is None:
        raise missing(f"{json_path}.name")
    call = ToolCall(block.id, block.name, read_arguments(block.input), block.source(json_path, DEFAULT_TTL_SECONDS))
    return Message("assistant", "", tool_calls=(call,))


def _image_url(source: Any) -> str | None:
    match source:
        case {"type": "base64", "media_type": str(media_type), "data": str(data)}:
            return f"data:{media_type};base64,{data}"
        case {"type": "url", "url": str(url)}:
            return url
    return None
