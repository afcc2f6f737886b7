"""Fills a model's `defaults` into a body, wherever its client has left those fields out."""

from collections.abc import Mapping, Sequence
from typing import Any

DefaultPaths = Mapping[str, Sequence[str]]
"""Gives the dotted paths under which an API has a field of chat completions, where those are not the field's name.

The default is written to the first, unless the body has any of them. A field with no path does not apply.
"""

_THINKING_PATHS = (
    "reasoning_effort",
    "reasoning.effort",
    "reasoning.enabled",
    "enable_thinking",
    "chat_template_kwargs.enable_thinking",
    "chat_template_kwargs.reasoning_effort",
)


def with_defaults(fields: Mapping[str, Any], defaults: Mapping[str, Any], paths: DefaultPaths) -> Mapping[str, Any]:
    """Returns the body's fields with the defaults added. The body has not been validated, and is left as it is."""
    if not defaults:
        return fields
    # Thinking has several spellings, and a default in one must not overrule the client in another.
    sets_thinking = _lookup(fields, "thinking.type") not in (None, "adaptive")
    sets_thinking = sets_thinking or any(isinstance(fields.get(name), bool | str) for name in ("thinking", "reasoning"))
    sets_thinking = sets_thinking or any(_lookup(fields, path) is not None for path in _THINKING_PATHS)
    overruled = set(_THINKING_PATHS) if sets_thinking else set()
    if _lookup(fields, "output_config.effort") is not None:  # Claude Code always sends one, so it turns nothing on
        overruled.add("chat_template_kwargs.reasoning_effort")
    result = dict(fields)
    for name, value in defaults.items():
        own_paths = paths.get(name, (name,))
        if not own_paths:
            continue
        if isinstance(value, Mapping):  # each of a table's keys is a default of its own
            values_by_path = {(name, key): item for key, item in value.items()}
        elif any(_lookup(fields, path) is not None for path in own_paths):
            continue
        else:
            values_by_path = {tuple(own_paths[0].split(".")): value}  # type: ignore[dict-item]
        for path, item in values_by_path.items():
            if ".".join(path) not in overruled:
                _set_default(result, path, item)
    return result


def _lookup(fields: Mapping[str, Any], path: str) -> Any:
    value: Any = fields
    for key in path.split("."):
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def _set_default(fields: dict[str, Any], path: Sequence[str], value: Any) -> None:
    """Sets a field that is missing or null. It copies an object before it changes it, and leaves a wrong type alone."""
    key, *inner_path = path
    present = fields.get(key)
    if not inner_path:
        fields[key] = value if present is None else present
    elif present is None or isinstance(present, Mapping):
        fields[key] = dict(present or {})
        _set_default(fields[key], inner_path, value)
