"""The cost model decides how much of a cached prefix to load, since computing it again can be faster."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from math import inf
from operator import attrgetter

from preheat.cache.index.tree import Node
from preheat.cache.tiers.base import AnyTier, TierRead
from preheat.kv_layout import PAGE_SIZE, RowLayout
from preheat.utils.throughput import PrefillThroughput, Throughput
from preheat.utils.units import MIB

_NOISE_TOKENS = 128
_MAX_NOISE_SECONDS = 0.01


@dataclass(frozen=True)
class CostModel:
    """A cost model holds the measured speeds of one model on its engine. Until prefill is measured, loading wins."""

    compute: Throughput = field(default_factory=PrefillThroughput)
    """This measures prefill, in prompt tokens per second."""
    upload: Throughput = field(default_factory=lambda: Throughput(16 * MIB, 0.0005, half_life_seconds=5))
    """This measures the bytes per second from the host's memory into the engine.

    Only a load measures it, so an estimate that forbids loading must not last. It starts from a guess of about
    32 GB/s, at which loading beats any engine's prefill, and soon returns to that.
    """
    fixed_noise: float | None = None
    """An engine that knows its own `noise` gives it here."""

    @property
    def noise(self) -> float:
        """Estimates within this many seconds count as equal. Loading then wins, since it spares the device.

        It is the time of a short prefill, so that a fast GPU does not wait for what it would have computed long since.
        """
        return self.fixed_noise or min(self.compute.seconds_for(_NOISE_TOKENS) or inf, _MAX_NOISE_SECONDS)

    def upload_seconds(self, size: int) -> float:
        return self.upload.seconds_for(size) or 0.0

    def favour_loading(self, size: int, tokens: int, reading_seconds: float = 0) -> bool:
        """Says whether reading and uploading `size` bytes is at least as fast as computing so many tokens."""
        computing_seconds = self.compute.seconds_for(tokens)
        if computing_seconds is None:
            return True
        return reading_seconds + self.upload_seconds(size) <= computing_seconds + self.noise


def reads_from_fastest_tiers(tiers: Sequence[AnyTier], nodes: Sequence[Node], layout: RowLayout) -> list[TierRead]:
    """Returns the reads that fetch each of these consecutive pages from the first tier that has it.

    They end before a page that no tier has, such as one that is only in the pool of another model with these weights.
    """
    if not tiers:
        return []
    fastest, *slower = tiers
    reads = []
    for is_held, group in groupby(nodes, fastest.table.locations.__contains__):
        run = list(group)
        run_reads = fastest.reads(run, layout) if is_held else reads_from_fastest_tiers(slower, run, layout)
        reads += run_reads
        if not run_reads or run_reads[-1].nodes[-1] is not run[-1]:
            break
    return reads


def plan_reads(
    tiers: Sequence[AnyTier],
    nodes: Sequence[Node],
    num_tokens: int,
    layout: RowLayout,
    cost_model: CostModel,
    held_tokens: int = 0,
    page_tokens: int = PAGE_SIZE,
) -> list[TierRead]:
    """Returns the reads for these pages, up to the point where loading saves the most time over computing.

    The prompt can use the pages' first `num_tokens` tokens, of which the engine has the first `held_tokens` already.
    Each page holds the state of `page_tokens` tokens.
    """
    reads = reads_from_fastest_tiers(tiers, nodes, layout)
    seconds_per_token = cost_model.compute.seconds_for(1)
    if seconds_per_token is None:
        return reads

    seconds_saved = [0.0]  # It is indexed by the number of reads that are made.
    tokens_read = 0
    loading_seconds = 0.0
    for read in reads:
        tokens_read += len(read.nodes) * page_tokens
        loading_seconds += read.seconds + cost_model.upload_seconds(len(read.nodes) * PAGE_SIZE * layout.token_bytes)
        computing_seconds = (min(tokens_read, num_tokens) - held_tokens) * seconds_per_token
        seconds_saved.append(computing_seconds - loading_seconds)
    most_saved = max(seconds_saved)
    noise = cost_model.noise
    read_count = 0
    if most_saved > 0 or loading_seconds <= noise:
        read_count = max(count for count, saved in enumerate(seconds_saved) if saved >= most_saved - noise)
    decline_reads(reads[read_count:])
    return reads[:read_count]


def decline_reads(reads: Sequence[TierRead]) -> None:
    """Tells the tiers that these reads seemed too slow to make, so that they can check whether that is still so."""
    for tier, declined in groupby(reads, attrgetter("tier")):
        tier.note_declined(list(declined))
