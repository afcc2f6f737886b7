"""Says what would have avoided a miss: as a sentence, and where a setting does it, as a line for the config file."""

import json
import math
from collections.abc import Mapping
from typing import NamedTuple

from preheat.events import Finding
from preheat.gateway import Gateway
from preheat.telemetry.misses import Miss
from preheat.utils.units import DAY, GIB, MIB

_FIRST_DISK_TIER_BYTES = 16 * GIB
_HOUR = 3600
_TOP = "at the top of the config file"


class Mend(NamedTuple):
    advice: str
    suggestion: str | None = None
    """This line of TOML can be pasted as it is."""


def mend_from_text(gateway: Gateway, miss: Miss, finding: Finding) -> Mend | None:
    """Returns the mend for a divergence. It tells of the prompt's text, so only those who may read that get it."""
    match finding.kind:
        case "changing_line":
            tenant = gateway.tenants.configured.get(miss.tenant)
            patterns = dict.fromkeys([*gateway.defer_patterns(miss.model, tenant), *finding.patterns])
            advice = (
                "A line of the system text changes from prompt to prompt. This moves it to the first user message. "
                f"Put it {_TOP}, or in the table of the model or the tenant, in place of any defer that is there."
            )
            return Mend(advice, f"defer = [{', '.join(map(_toml_string, patterns))}]")
        case "long_line":
            return Mend(
                "What changes is inside a long line of the system text. Have the client put it at the end of that "
                "text, or on a line of its own, which defer can then move."
            )
        case "tool_order" if not gateway.sorts_tools(miss.model):
            advice = "The tools, or their keys, come in another order. Put this in the model's table, [models.NAME]."
            return Mend(advice, "sort_tools = true")
        case "template_date":
            return Mend(
                "The chat template writes today's date into the prompt, so each prefix misses once after midnight. "
                "Run preheat warm then, or take the date out of the template."
            )
    return None


def mend_from_settings(gateway: Gateway, miss: Miss, capacities: Mapping[str, int]) -> Mend | None:
    """Returns the mend for a prompt that was, or could have been, cached. `capacities` has each tier's bytes."""
    match miss.reason:
        case "evicted":
            quota = gateway.cache_quotas.get(miss.tenant)
            if quota and quota < max(capacities.values()):
                advice = "The prompt was evicted, and the tenant has a quota. Raise it, in the tenant's table."
                return Mend(advice, f'cache_quota = "{_toml_size(2 * quota)}"')
            tier = next((name for name in ("disk", "ram") if capacities[name]), "disk")
            size = 2 * capacities[tier] or _FIRST_DISK_TIER_BYTES
            advice = f"The prompt was evicted to make room. A larger tier keeps more. Put this {_TOP}."
            return Mend(advice, f'{tier}_cache = "{_toml_size(size)}"')
        case "expired":
            advice = (
                f"The prompt went unused for too long. Put this {_TOP}. A request's own prompt_cache_retention of "
                "24h holds whatever that says."
            )
            return Mend(advice, f'cache_max_age = "{_toml_duration(2 * gateway.settings.cache_max_age)}"')
        case "no_snapshot":
            return Mend("This model resumes only from a checkpoint. A cache breakpoint where prompts part makes one.")
        case "other_adapters":
            return Mend("Adapters share no KV. Keep a conversation on one choice of lora, with the same scales.")
        case "not_written":
            return Mend("The request's explicit cache mode stores nothing after its last breakpoint.")
    return None


def _toml_string(text: str) -> str:
    """Writes a literal string where it can, in which a pattern's backslashes need no doubling."""
    if "'" not in text and text.isprintable():
        return f"'{text}'"
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _toml_size(size: int) -> str:
    return f"{math.ceil(size / GIB)}GiB" if size >= GIB else f"{math.ceil(size / MIB)}MiB"


def _toml_duration(seconds: float) -> str:
    return f"{math.ceil(seconds / DAY)}d" if seconds >= DAY else f"{math.ceil(seconds / _HOUR)}h"
