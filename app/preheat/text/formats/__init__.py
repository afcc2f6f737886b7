"""This is the table of tool-call formats. A new format is a `CallFormat` in a module of its own, and a row here."""

from collections.abc import Mapping

from preheat.text.formats.base import CallFormat, CallSink, ToolSignature
from preheat.text.formats.hermes import HermesFormat
from preheat.text.formats.llama3 import Llama3Format
from preheat.text.formats.mistral import MistralFormat
from preheat.text.formats.mistral_args import MistralArgsFormat

__all__ = ["CALL_FORMATS", "CallFormat", "CallSink", "ToolSignature"]

CALL_FORMATS: Mapping[str, CallFormat] = {
    "hermes": HermesFormat(),
    "llama3": Llama3Format(),
    "mistral": MistralFormat(),
    "mistral-args": MistralArgsFormat(),
}
"""Detection tries the formats in this order, and takes the first that matches."""
