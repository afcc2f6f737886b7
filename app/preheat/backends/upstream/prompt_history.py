"""This module remembers the text of recent prompts. An upstream's cache cannot be seen, so they explain its misses."""

import json
import re
import time
from dataclasses import dataclass, replace
from itertools import chain, islice, takewhile
from typing import Any

from blake3 import blake3

from preheat.backends.relay import PromptPart, RawRequest
from preheat.backends.upstream.prefixes import KEY_BYTES
from preheat.chat import INSTRUCTION_ROLES
from preheat.events import Cause, Divergence, Explanation, Finding
from preheat.text.edits import is_edit
from preheat.text.findings import find_changing_line, find_reordered_tools
from preheat.text.overlap import common_prefix_length
from preheat.utils.fair_lru import FairLRU
from preheat.utils.units import DAY, MIB

_BUDGET_BYTES = 64 * MIB
_NODE_OVERHEAD_BYTES = 400  # a node takes about this much memory besides its text
_MAX_PARTS = 4096  # a prompt's further parts are joined into one
_MAX_CHILDREN = 8  # a prompt is compared with only the latest continuations of its prefix
_COMPARED_END_CHARACTERS = 32
_TOOL_NAME = re.compile(r'"name": "([^"]*)"')


@dataclass(frozen=True, slots=True)
class _Node:
    """A node stands for one prefix of a relayed prompt."""

    part: PromptPart | None
    """The prefix ends with this part. The root, which is the empty prefix, has none."""
    replica_index: int
    """The prefix was last sent to the replica at this position in the pool."""
    last_sent: float
    child_keys: tuple[bytes, ...]
    """These are the keys of the prefixes that are one part longer, the latest first."""


class PromptHistory:
    """The history is a prefix tree of prompts' parts. A node's key is a hash of all the parts up to it."""

    def __init__(self, max_age: float) -> None:
        self._max_age = min(max_age, DAY)  # no request can allow its prompt to be kept for longer than a day
        self._nodes: FairLRU[bytes, _Node] = FairLRU(_BUDGET_BYTES)

    def record(self, tenant: str, root: bytes, parts: list[PromptPart], replica_index: int) -> None:
        """Adds a prompt that a replica has answered, and renews each of its prefixes."""
        now = time.time()
        keys = _node_keys(root, parts)
        # The longest prefix is put first, so that a prefix is evicted only after those that extend it.
        for depth in reversed(range(len(keys))):
            child_keys = keys[depth + 1 : depth + 2]  # this is empty at the prompt's end
            if old_node := self._nodes.get(tenant, keys[depth]):
                child_keys.extend(old_node.child_keys)
            distinct_child_keys = tuple(dict.fromkeys(child_keys))[:_MAX_CHILDREN]
            part = parts[depth - 1] if depth > 0 else None
            size = _NODE_OVERHEAD_BYTES + (len(part.text) if part else 0)
            self._nodes.put(tenant, keys[depth], _Node(part, replica_index, now, distinct_child_keys), size)

    def expire(self) -> None:
        """Drops the prefixes that have not been sent within the cache's maximum age."""
        cutoff = time.time() - self._max_age
        self._nodes.expire(lambda node: node.last_sent < cutoff)

    def forget(self, tenant: str | None) -> None:
        """Drops one tenant's prompts, or every tenant's if `tenant` is None."""
        self._nodes.forget(tenant)

    def explain(self, tenant: str, root: bytes, parts: list[PromptPart]) -> Explanation:
        """Says how many of the prompt's characters were sent before, to which replica, and where it diverges."""
        keys = _node_keys(root, parts)
        path = self._longest_known_path(tenant, keys)
        known_parts = max(len(path) - 1, 0)  # the path starts with the root, which has no part
        seen_characters = sum(len(part.text) for part in parts[:known_parts])
        replica_index = path[-1].replica_index if known_parts else None
        divergence = None

        children = self._children(tenant, path[-1]) if path else []
        if children and known_parts < len(parts):
            new_part = parts[known_parts]
            overlaps = [_shared_characters(new_part, child.part) for child in children]
            shared = max(overlaps)
            closest = children[overlaps.index(shared)]
            if closest.part:
                divergence = _find_divergence(parts, known_parts, closest.part, shared)
            if shared:
                seen_characters += shared
                replica_index = closest.replica_index

        length = sum(len(part.text) for part in parts)
        tiers = {"upstream": seen_characters} if seen_characters else {}
        lost: dict[Cause, int] = {}
        if length > seen_characters:
            lost["diverged" if divergence else "first_seen"] = length - seen_characters
        return Explanation("characters", length, tiers, lost, keys[-1], divergence, replica_index)

    def _longest_known_path(self, tenant: str, keys: list[bytes]) -> list[_Node]:
        """Returns the nodes from the root to the prompt's longest remembered prefix."""
        path = []
        for key in keys:
            node = self._nodes.get(tenant, key)
            if node is None:
                break
            path.append(node)
        return path

    def _children(self, tenant: str, node: _Node) -> list[_Node]:
        """Returns those of the node's children that have not been evicted."""
        children = [self._nodes.get(tenant, key) for key in node.child_keys]
        return [child for child in children if child is not None]


def prompt_parts(request: RawRequest) -> list[PromptPart]:
    """Returns the parts of the request's prompt. Their number is bounded, since they are recorded on the event loop."""
    if request.rules.prompt_parts is None:
        return []
    dump_json = _dump_json_in_pieces if request.is_large else json.dumps
    remaining = request.rules.prompt_parts(request.fields, dump_json)
    parts = list(islice(remaining, _MAX_PARTS))
    first_excess = next(remaining, None)
    if first_excess is not None:
        text = "".join(f"{part.role}:{part.text}\n" for part in chain([first_excess], remaining))
        parts.append(PromptPart(first_excess.place, first_excess.role, text, is_text=False))
    return parts


def _dump_json_in_pieces(value: Any) -> str:
    """Returns the same text as `json.dumps`, which would hold the GIL throughout and so stall the event loop."""
    return "".join(json.JSONEncoder().iterencode(value))


def _node_keys(root: bytes, parts: list[PromptPart]) -> list[bytes]:
    """Returns the key of the empty prefix, and then the key of the prefix that ends with each part."""
    keys = [blake3(root).digest(KEY_BYTES)]
    for part in parts:
        content = f"{len(part.role)}:{part.role}{part.text}".encode()
        keys.append(blake3(keys[-1] + content).digest(KEY_BYTES))
    return keys


def _find_divergence(parts: list[PromptPart], index: int, old_part: PromptPart, shared: int) -> Divergence | None:
    """Describes how the part at `index` differs from an earlier prompt's, or returns None if the two are unrelated."""
    part = parts[index]
    old_rest = old_part.text[shared:]
    if _is_tool(old_part) and not _is_tool(part):
        has_tool_in_common = index > 0
        return Divergence.between("tools", None, part.text, old_part.text, 0) if has_tool_in_common else None
    finding = _examine(parts, index, shared, old_rest)
    has_same_end = part.text[-_COMPARED_END_CHARACTERS:] == old_part.text[-_COMPARED_END_CHARACTERS:]
    is_edited = has_same_end or is_edit(part.text, shared, old_rest)
    if not (index > 0 or is_edited or (finding and _is_tool(part))):
        return None
    character = part.offset + shared if part.is_text else None
    divergence = Divergence.between(part.place, character, part.text, old_part.text, shared, finding)
    is_unanswered = part.role == "user" and all(later.role != "assistant" for later in parts[index:])
    return replace(divergence, is_new_question=is_unanswered and not is_edited)


def _examine(parts: list[PromptPart], index: int, shared: int, old_rest: str) -> Finding | None:
    """Looks for a cause that has a mend, if the difference is in a tool or in the system text."""
    part = parts[index]
    tools = list(takewhile(_is_tool, parts))
    if index < len(tools):
        names = {name[1] for tool in tools if (name := _TOOL_NAME.search(tool.text))}
        return find_reordered_tools(part.text[:shared], old_rest, names, part.text)
    texts = [each.text for each in takewhile(_is_instruction, parts[len(tools) :])]
    if index >= len(tools) + len(texts):
        return None
    position = sum(len(text) + len("\n") for text in texts[: index - len(tools)]) + shared
    return find_changing_line("\n".join(texts), position, old_rest, has_tools=bool(tools))


def _is_tool(part: PromptPart) -> bool:
    return part.place.startswith("tools")


def _is_instruction(part: PromptPart) -> bool:
    return part.is_text and (part.role in INSTRUCTION_ROLES or part.place == "instructions")


def _shared_characters(new_part: PromptPart, old_part: PromptPart | None) -> int:
    """Returns the length of the two parts' common start, which is 0 if their roles differ."""
    if old_part is None or old_part.role != new_part.role:
        return 0
    return common_prefix_length(new_part.text, old_part.text)
