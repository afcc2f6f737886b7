"""Lists the rows of the comparison with the peers. A row is one workload, with its title and unit."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from benchmarks.workloads import Workloads
from tests.support.schemas import json_schema_format


class Row(NamedTuple):
    """A row's unit is "ms", where less is better, or "tokens/s", where more is."""

    title: str
    unit: str
    run: Callable[[Workloads], Awaitable[float]]
    as_token_ids: bool = False


def _closed_object(**properties: object) -> dict[str, object]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


_TASK = _closed_object(state={"enum": ["open", "closed"]}, urgent={"type": "boolean"}, title={"type": "string"})
# No reply of 128 tokens can complete so many tasks, so every server generates as many tokens.
_TASK_LIST = json_schema_format(_closed_object(tasks={"type": "array", "items": _TASK, "minItems": 32}))

_short_streams = partial(Workloads.streams, tokens=128)
_many_streams = partial(Workloads.streams, count=64)

DEFAULT_ROWS = {
    "turn": Row("one conversation: first token", "ms", Workloads.one_conversation),
    "conversations": Row("16 conversations: first token", "ms", Workloads.conversations),
    "overflow": Row("32 conversations, over the pool", "ms", partial(Workloads.conversations, count=32)),
    "streams": Row("8 streams on one prefix", "tokens/s", Workloads.streams),
    "64-streams": Row("64 streams on one prefix", "tokens/s", _many_streams),
    "burst": Row("8 cold requests at once", "ms", Workloads.burst),
    "decode": Row("decode, one stream", "tokens/s", Workloads.decode),
    "prefill": Row("cold prefill", "tokens/s", Workloads.prefill),
    "unrelated": Row("32 streams with nothing in common", "tokens/s", Workloads.unrelated_streams),
    "turn-ids": Row("one conversation, given token ids", "ms", Workloads.one_conversation, as_token_ids=True),
    "conversations-ids": Row("16 conversations, given token ids", "ms", Workloads.conversations, as_token_ids=True),
    "prefill-ids": Row("cold prefill, given token ids", "tokens/s", Workloads.prefill, as_token_ids=True),
    "stall": Row("longest pause beside a long prompt", "ms", Workloads.stall),
    "logprobs": Row("8 streams with logprobs", "tokens/s", partial(_short_streams, logprobs=True, top_logprobs=5)),
    "schema": Row("8 streams with a JSON schema", "tokens/s", partial(_short_streams, response_format=_TASK_LIST)),
}
ROWS = DEFAULT_ROWS | {
    "64-sampled": Row("64 sampled streams", "tokens/s", partial(_many_streams, temperature=0.8, top_p=0.9)),
    "repeat": Row("an exact repeat: first token", "ms", Workloads.repeat),
    "long-turn": Row("a long conversation: first token", "ms", Workloads.long_conversation),
    "one-round": Row("16 conversations, one turn each", "ms", partial(Workloads.conversations, turns=1)),
}


class AgentRow(NamedTuple):
    title: str
    unit: str


AGENT_ROWS = {
    "follow-up": AgentRow("a follow-up turn: first token", "ms"),
    "restart": AgentRow("the first turn after a restart", "ms"),
    "cold": AgentRow("cold prefill", "tokens/s"),
    "stream": AgentRow("one stream", "tokens/s"),
}
"""These are the rows of `benchmarks.embedded_agents`, which all come from one set of conversations."""


def is_time(row: str) -> bool:
    """Says whether less is better in a row of either kind."""
    return (ROWS | AGENT_ROWS)[row].unit == "ms"
