"""Writes a string's pattern, format and bounds as the one keyword of them that llama.cpp would read."""

from preheat.backends.llamacpp.schemas.patterns import (
    MAX_BOUND,
    MAX_REPETITIONS,
    UnsupportedPattern,
    any_string_pattern,
    rewrite_pattern,
)
from preheat.chat import Schema
from preheat.text.schema_formats import PATTERN_OF_FORMAT


def string_schema(
    pattern: str | None, format_name: str | None, min_length: int, max_length: int | None
) -> tuple[Schema, list[str]]:
    """Returns a schema that llama.cpp compiles, and the keywords that it does not enforce.

    A pattern is taken to define the format beside it, as it does in zod's schemas.
    """
    # llama.cpp has rules of its own for a few formats, but its dates include February 31.
    format_pattern = PATTERN_OF_FORMAT.get(format_name or "")
    lost: list[str] = []
    for keyword, candidate in (("pattern", pattern), ("format", format_pattern)):
        if candidate is None:
            continue
        try:
            rewritten = rewrite_pattern(candidate, min_length, max_length)
        except UnsupportedPattern:
            lost.append(keyword)
            continue
        if rewritten.shortest < min_length:
            lost.append("minLength")
        if max_length is not None and rewritten.longest > max_length:
            lost.append("maxLength")
        return {"type": "string", "pattern": rewritten.pattern}, lost

    if min_length > MAX_BOUND:
        min_length = 0
        lost.append("minLength")
    if max_length is not None and max_length > MAX_BOUND:
        max_length = None
        lost.append("maxLength")
    if max(min_length, max_length or 0) > MAX_REPETITIONS:
        return {"type": "string", "pattern": any_string_pattern(min_length, max_length)}, lost
    bounds = {"minLength": min_length or None, "maxLength": max_length}
    return {"type": "string"} | {keyword: bound for keyword, bound in bounds.items() if bound is not None}, lost
