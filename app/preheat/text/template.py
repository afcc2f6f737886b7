"""This module renders a model's Jinja chat template, to the same text as the transformers library does."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Environment, Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from preheat.chat import Conversation, Message
from preheat.errors import InvalidRequest, StartupError
from preheat.text.sandbox import TemplateSandbox

_PLAIN_JSON = json.JSONEncoder(ensure_ascii=False)


class ChatTemplate:
    """A chat template turns a conversation into a prompt's text. It comes with the model, so it runs in a sandbox."""

    def __init__(self, source: str, special_tokens: Mapping[str, str], tool_source: str | None = None) -> None:
        """`special_tokens` maps variables such as `bos_token` to their tokens' spellings.

        `tool_source` is a second template, which some models have for conversations with tools.
        """
        environment = TemplateSandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _raise_exception, "strftime_now": _strftime_now, **special_tokens}
        try:
            self._template = _compile(environment, source)
            self._tool_template = _compile(environment, tool_source) if tool_source else None
        except TemplateError as error:
            raise StartupError(f"The chat template is not valid Jinja: {error}.") from error
        self.source = source + (tool_source or "")
        """This is searched for what the templates know, such as the markers of reasoning."""
        self._knows_developer_role = "'developer'" in self.source or '"developer"' in self.source

    def variables(self, conversation: Conversation) -> dict[str, Any]:
        """Returns all that the template gets from a request, as plain JSON values."""
        messages = [self._message_fields(message) for message in conversation.messages]
        tools = [tool.definition for tool in conversation.tools]
        # Earlier calls need the template for tools too, since the other would drop them.
        has_calls = self._tool_template and any(message.tool_calls for message in conversation.messages)
        return {
            "documents": None,
            **conversation.variables,
            "messages": messages,
            "tools": tools if tools or has_calls else None,
        }

    def render(self, variables: Mapping[str, Any]) -> str:
        """Returns the prompt, which ends with the opening of the assistant's turn."""
        has_tools = variables.get("tools") is not None
        template = self._tool_template if self._tool_template and has_tools else self._template
        try:
            return template.render(variables, add_generation_prompt=True)
        except Exception as error:  # a template is a program, so odd messages can make it raise anything
            raise InvalidRequest(
                f"The model's chat template refused these messages: {error}", param="messages"
            ) from error

    def _message_fields(self, message: Message) -> dict[str, Any]:
        role = message.role
        if role == "developer" and not self._knows_developer_role:
            role = "system"
        calls = [call.in_openai_form(call.arguments) for call in message.tool_calls]
        return {"role": role, "content": message.content} | message.optional_fields(calls)


class _GenerationTag(Extension):
    """The tag `{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)  # the tag's name
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _compile(environment: Environment, source: str) -> Template:
    template = environment.from_string(source)
    template.globals = dict(template.globals)  # each rendering copies them, which is slow for Jinja's `ChainMap`
    return template


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Replaces Jinja's own `tojson`, which sorts keys and escapes HTML, as the models' training data did not."""
    if ensure_ascii or layout:
        return json.dumps(value, ensure_ascii=ensure_ascii, **layout)
    return _PLAIN_JSON.encode(value)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
