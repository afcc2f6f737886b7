"""Says in sentences what is wrong with the server now, for the `warnings` of /cache/stats."""

from collections.abc import Iterable, Iterator, Mapping
from time import monotonic
from typing import Any

from preheat.api.translator import Json
from preheat.backends.base import Backend
from preheat.utils.units import MINUTE

_RECENT_SECONDS = 15 * MINUTE
_COSTLY_FAULTS = {
    "write_errors": "Failed writes",
    "read_errors": "Failed reads",
    "slow_reads": "Reads that were too slow",
    "dropped_writes": "Writes that it could not keep up with",
    "damaged": "Damaged snapshots",
    "missing": "Snapshots that disappeared",
    "refusals": "Refused commands",
}
"""These faults mean that a tier is losing hits. The others are harmless, or show in the tier's state."""


def model_warnings(backends: Mapping[str, Backend], visible_models: Iterable[str], *, is_admin: bool) -> Iterator[str]:
    """Yields a sentence for each model that cannot answer, and for the admin one for each replica that is down."""
    for model in visible_models:
        backend = backends[model]
        if backend.unavailable_reason:
            yield f"The model {model} cannot answer. {backend.unavailable_reason}"
        elif is_admin:
            details: Mapping[str, Any] = backend.details
            for url, replica in details.get("replicas", {}).items():
                if replica["fault"]:
                    yield f"The replica {url} of {model} is down: {replica['fault']}."


class TierWarnings:
    """Warns of tiers that are out of use, or have had faults lately.

    A tier only counts its faults, so a fault is dated by the first look that finds its counter higher.
    """

    def __init__(self) -> None:
        self._first_seen: dict[tuple[str, str], tuple[int, float]] = {}
        """This maps a tier and a fault to the latest count, and to the time at which that was first seen."""

    def describe(self, tiers: Mapping[str, Json], *, is_admin: bool) -> Iterator[str]:
        """Takes the admin's figures of the tiers. A tenant learns only which fail, since the counts are everyone's."""
        for name, tier in tiers.items():
            if problems := list(self._problems(name, tier)):
                details = problems if is_admin else ["The admin can see why."]
                yield " ".join([f"The {name} tier is failing, which costs hits.", *details])

    def _problems(self, name: str, tier: Json) -> Iterator[str]:
        if tier.get("fault"):
            yield f"It is out of use: {tier['fault'].rstrip('.')}."
        if tier.get("writable") is False:
            yield "Its folder cannot be written to, or another server is using it."
        for fault, count in tier.get("faults", {}).items():
            if count and fault in _COSTLY_FAULTS and self._is_recent(name, fault, count):
                yield f"{_COSTLY_FAULTS[fault]}: {count:,}."

    def _is_recent(self, tier: str, fault: str, count: int) -> bool:
        now = monotonic()
        known_count, since = self._first_seen.get((tier, fault), (0, now))
        if count > known_count:
            self._first_seen[tier, fault] = (count, now)
            return True
        return now - since < _RECENT_SECONDS
