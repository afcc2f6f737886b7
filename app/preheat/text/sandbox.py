"""Jinja's sandbox, with shortcuts for what chat templates do for every message.

The sandbox inspects each attribute that a template reads and each function that it calls, which takes most of a
rendering's time. The shortcuts cover only cases that it always allows, and give the same values.
"""

from types import BuiltinMethodType
from typing import Any

from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

_DICT_ATTRIBUTES = frozenset(dir(dict))
_HARMLESS_ATTRIBUTES = {
    str: {"startswith", "endswith", "strip", "lstrip", "rstrip", "split", "replace"},
    dict: {"get", "items", "keys", "values"},
    LoopContext: {"first", "last", "index", "index0", "length", "previtem", "nextitem"},
}


class TemplateSandbox(ImmutableSandboxedEnvironment):
    """A template in this environment can neither change its variables nor reach the rest of the process."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if attribute in _HARMLESS_ATTRIBUTES.get(kind, ()):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if type(obj) is Namespace:  # it holds only what the template has put there
            return not attr.startswith("_")
        return super().is_safe_attribute(obj, attr, value)

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        keywords_are_jinjas = keywords.keys() <= {"_loop_vars", "_block_vars"}
        if type(function) is BuiltinMethodType and type(function.__self__) in (str, dict) and keywords_are_jinjas:
            return function(*arguments)
        return super().call(context, function, *arguments, **keywords)
