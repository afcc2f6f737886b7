"""This module validates a `response_template`, and compiles its patterns."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from preheat.text.formats.declared.patterns import Pattern

Purpose = Literal["text", "reasoning", "calls"]

_PURPOSES: Mapping[str, Purpose] = {
    **dict.fromkeys(("reasoning_content", "reasoning", "thinking"), "reasoning"),
    "tool_calls": "calls",
}


class _FieldSpec(BaseModel):
    model_config = ConfigDict(extra="forbid")

    open: str | list[str] | None = None
    open_pattern: str | None = None
    close: str | list[str] | None = None
    close_pattern: str | None = None
    content: Literal["text", "int", "float", "bool", "json", "xml-inline", "kv-lines", "python-call-list"] = "text"
    content_args: dict[str, Any] = Field(default_factory=dict)
    repeats: bool = False
    join: str | None = None
    optional: bool = True
    transform: Any = None
    transform_each: bool = False


class _TemplateSpec(BaseModel):
    model_config = ConfigDict(extra="forbid")

    version: Literal[1] = 1
    defaults: dict[str, Any] = Field(default_factory=dict)
    start_anchor: str | list[str] | None = None
    start_anchor_pattern: str | None = None
    fields: dict[str, _FieldSpec] = Field(min_length=1)


@dataclass(frozen=True, eq=False)
class Region:
    """A region is one field of the template. One with no opener takes all text that lies in no other."""

    purpose: Purpose
    """A field that an answer has no place for counts as text, so that it is not lost."""
    opener: Pattern | None
    closer: Pattern | None
    spec: _FieldSpec


@dataclass(frozen=True, eq=False)
class ResponseTemplate:
    start_anchor: Pattern
    """The assistant's message begins after the last match of this in the prompt."""
    regions: tuple[Region, ...]
    spellings: tuple[str, ...]
    """These are all of the template's texts, in which a tokenizer may have special tokens."""
    spelled: Callable[[str], str]
    """This spells out the special tokens of a rendered prompt, which is how the patterns know them."""

    @classmethod
    def load(cls, declaration: Mapping[str, Any], spelled: Callable[[str], str]) -> Self:
        """Raises `ValueError`, with the cause, if the declaration is not one that we can follow."""
        try:
            spec = _TemplateSpec.model_validate(declaration)
        except ValidationError as error:
            problem = error.errors()[0]
            raise ValueError(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
        regions = tuple(
            Region(
                _PURPOSES.get(name, "text"),
                _anchor(field.open, field.open_pattern),
                _anchor(field.close, field.close_pattern),
                field,
            )
            for name, field in spec.fields.items()
        )
        start_anchor = _anchor(spec.start_anchor, spec.start_anchor_pattern)
        if start_anchor is None:
            raise ValueError("it has no start_anchor")
        if sum(region.opener is None for region in regions) > 1:
            raise ValueError("more than one of its fields has no opener")
        unescaped = (re.sub(r"\\(\W)", r"\1", text) for text in _strings(declaration["fields"]))
        return cls(start_anchor, regions, tuple(unescaped), spelled)

    def has(self, purpose: Purpose) -> bool:
        return any(region.purpose == purpose for region in self.regions)

    @property
    def has_several_openers(self) -> bool:
        """Returns whether a field lists several ways to open it, of which a chat template can show only one."""
        return any(isinstance(region.spec.open, list) and len(region.spec.open) > 1 for region in self.regions)


def _anchor(literals: str | list[str] | None, pattern: str | None) -> Pattern | None:
    if literals is None:
        return None if pattern is None else Pattern(pattern)
    literals = [literals] if isinstance(literals, str) else literals
    if pattern is not None or not literals or not all(literals):
        raise ValueError("a delimiter must be either a pattern, or texts that are not empty")
    return Pattern.of_literals(literals)


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        for member in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(member)
