"""A model's chat template, rendered as transformers renders it."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from preheat.chat import Conversation, Message
from preheat.errors import InvalidRequest, StartupError


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        """`special_tokens` holds the spellings of `bos_token` and the like."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _refuse, "strftime_now": _format_now, **special_tokens}
        try:
            self._template = environment.from_string(source)
        except TemplateError as error:
            raise StartupError(f"The chat template is not valid Jinja: {error}.") from error
        self.source = source
        self._knows_developer = "'developer'" in source or '"developer"' in source

    def variables(self, conversation: Conversation) -> dict[str, Any]:
        """All that the template gets from a request, as plain JSON values."""
        messages = [self._plain(message) for message in conversation.messages]
        tools = [tool.definition for tool in conversation.tools] or None
        return {"documents": None, **conversation.variables, "messages": messages, "tools": tools}

    def render(self, variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render(variables, add_generation_prompt=True)
        except Exception as error:  # a template is a program, and fails on odd messages in any way it likes
            raise InvalidRequest(
                f"The model's chat template refused these messages: {error}", param="messages"
            ) from error

    def _plain(self, message: Message) -> dict[str, Any]:
        role = "system" if message.role == "developer" and not self._knows_developer else message.role
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.tool_calls
        ]
        return {"role": role, "content": message.content} | message.optional_fields(calls)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
