"""Applies `defer` to a chat or Responses body that goes to an upstream, and so is neither parsed nor validated."""

from collections.abc import Mapping
from typing import Any

from preheat.text.deferral import LineSplitter
from preheat.text.messages import PARAGRAPH_BREAK

Fields = Mapping[str, Any]


def defer_in_chat_body(fields: Fields, splitter: LineSplitter) -> Fields:
    messages = fields.get("messages")
    if not isinstance(messages, list):
        return fields
    return {**fields, "messages": _defer_in_messages(messages, splitter, text_type="text")}


def defer_in_responses_body(fields: Fields, splitter: LineSplitter) -> Fields:
    """Takes `instructions` for a system message before the input."""
    sent = fields.get("input")
    items = [{"role": "user", "content": sent}] if isinstance(sent, str) else sent
    if not isinstance(items, list):
        return fields
    # A request that continues a stored response may bring no user message. Its lines must move all the same, or its
    # instructions would differ from those of the earlier turns.
    needs_message = fields.get("previous_response_id") and not any(_has_role(item, "user") for item in items)
    before = [{"role": "system", "content": fields.get("instructions")}, *items]
    before += [{"role": "user", "content": ""}] if needs_message else []
    instructions, *after = _defer_in_messages(before, splitter, text_type="input_text")
    if not splitter.moved_lines:
        return fields
    changed = {"instructions": instructions["content"]} if "instructions" in fields else {}
    return {**fields, **changed, "input": after}


def _defer_in_messages(messages: list[Any], splitter: LineSplitter, text_type: str) -> list[Any]:
    first_user = next((index for index, message in enumerate(messages) if _has_role(message, "user")), None)
    if first_user is None or not isinstance(messages[first_user].get("content"), str | list):
        return messages
    result = list(messages)
    lines: list[str] = []
    for index, message in enumerate(messages):
        if not _has_role(message, "system", "developer"):
            break
        result[index] = {**message, "content": _without_lines(message.get("content"), splitter, lines)}
    if not lines:
        return messages
    moved = "\n".join(lines)
    content = messages[first_user]["content"]
    if isinstance(content, list):
        content = [{"type": text_type, "text": moved}, *content]
    else:
        content = f"{moved}{PARAGRAPH_BREAK}{content}" if content else moved
    result[first_user] = {**messages[first_user], "content": content}
    return result


def _without_lines(content: Any, splitter: LineSplitter, lines: list[str]) -> Any:
    """Returns a message's content, or one part of it, without its matching lines, which it adds to `lines`."""
    if isinstance(content, list):
        return [_without_lines(part, splitter, lines) for part in content]
    if isinstance(content, dict) and isinstance(content.get("text"), str):
        return {**content, "text": _without_lines(content["text"], splitter, lines)}
    if not isinstance(content, str):
        return content
    kept, moved = splitter.split(content)
    lines += (content[start:end] for start, end in moved)
    return "".join(content[start:end] for start, end in kept)


def _has_role(message: Any, *roles: str) -> bool:
    return isinstance(message, dict) and message.get("role") in roles
