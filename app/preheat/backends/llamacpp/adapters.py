"""Reads the LoRA adapters that llama-server has loaded, and gives each choice of them a namespace of its own.

An adapter changes every token's KV, and llama-server does not keep adapters apart by itself: a slot file does not say
which made it, and a request that names none reuses whatever its slot holds. So every request that preheat sends names
the scale of each adapter, and a slot is only ever reused within one namespace.
"""

import asyncio
import json
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from blake3 import blake3

from preheat.backends.llamacpp.http.bodies import AdapterScales
from preheat.backends.llamacpp.http.client import LlamaClient
from preheat.backends.llamacpp.model.gguf import content_hash
from preheat.backends.llamacpp.server.flags import ADAPTERS_OFF, Flags
from preheat.errors import InvalidRequest, StartupError
from preheat.identity import Key, Namespace

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Adapters:
    """The adapters of one running llama-server. An adapter's id is its position in each of these tuples."""

    fingerprints: tuple[str, ...]
    """The hash of each file's content, in hex."""
    default_scales: AdapterScales
    """A request that chooses no adapters gets these."""
    activated: frozenset[int]
    """These adapters apply only after their last invocation in a prompt, so a token's KV depends on later ones."""

    @classmethod
    async def read(cls, client: LlamaClient, flags: Flags, *, launched_at_ns: int) -> Self:
        """Asks a llama-server that has just been launched for its adapters, and hashes their files."""
        await turn_off_unapplied(client, flags)
        listed = await client.call("/lora-adapters")
        fingerprints = []
        activated = set()
        for adapter in listed:
            path = Path(adapter["path"])
            if adapter.get("alora_invocation_tokens"):
                activated.add(adapter["id"])
                logger.warning("%s is an activated LoRA, so the requests that apply it are not cached", path)
            fingerprints.append(await asyncio.to_thread(_fingerprint, path, launched_at_ns))
        default_scales = tuple(_as_float32(adapter["scale"]) for adapter in listed)
        return cls(tuple(fingerprints), default_scales, frozenset(activated))

    def scales(self, chosen: Mapping[int, float] | None) -> AdapterScales:
        """Returns each adapter's scale for a request's choice, or raises `InvalidRequest` for an unknown id."""
        if chosen is None:
            return self.default_scales
        count = len(self.fingerprints)
        for adapter_id in chosen:
            if adapter_id >= count:
                known = f"ids 0 to {count - 1}" if count else "none. The operator loads them with llama-server's --lora"
                message = f"lora names adapter {adapter_id}, but this model has {known}."
                raise InvalidRequest(message, code="unknown_adapter", param="lora")
        return tuple(_as_float32(chosen.get(adapter_id, 0)) for adapter_id in range(count))

    def is_cacheable(self, scales: AdapterScales) -> bool:
        return not any(scales[adapter_id] for adapter_id in self.activated)

    def namespace(self, base: Namespace, scales: AdapterScales) -> Namespace:
        """Narrows the base model's namespace to the adapters that apply. What is hashed here is a stored format.

        Adapters count by their content and not by their ids, so their order and the unused ones do not matter.
        """
        applied = sorted(pair for pair in zip(self.fingerprints, scales, strict=True) if pair[1])
        if not applied:
            return base
        key = blake3(b"preheat adapters v1" + base.key + json.dumps(applied).encode()).digest()
        return replace(base, key=Key(key))


async def turn_off_unapplied(client: LlamaClient, flags: Flags) -> None:
    """Carries out `--lora-init-without-apply`, in spite of which llama-server goes on to apply every adapter."""
    if flags.has(*ADAPTERS_OFF):
        listed = await client.call("/lora-adapters")
        await client.call("/lora-adapters", [{"id": adapter["id"], "scale": 0} for adapter in listed])


def _fingerprint(path: Path, launched_at_ns: int) -> str:
    """Hashes an adapter's file, which must still be the one that llama-server has loaded."""
    try:
        fingerprint = content_hash(path)
        changed_at_ns = max(path.stat().st_ctime_ns, path.lstat().st_ctime_ns)
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from error
    if launched_at_ns < changed_at_ns <= time.time_ns():  # a time in the future is another machine's clock
        raise StartupError(f"{path} changed while it was loading. Start again.")
    return fingerprint.hex()


def _as_float32(scale: float) -> float:
    """Rounds a scale as llama-server does, so that scales that it takes for equal are equal here too."""
    return float(np.float32(scale))
