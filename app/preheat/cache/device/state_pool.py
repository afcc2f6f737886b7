"""A `StatePool` holds the state that one model can resume only from a checkpoint, on the device beside its pages.

Running sequences and checkpoints share the pool's blocks. A checkpoint gives way to a running sequence, but if it is
on its way to the lower tiers, a sequence that has not started waits for it to get there.

Each turn of a conversation leaves large checkpoints that the next turn supersedes. So the offload of such a checkpoint
is *deferred*: it starts only after a while, when the pool is getting full, or at shutdown.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain

from preheat.cache.context import CacheContext
from preheat.cache.device.blocks import Blocks
from preheat.cache.device.state_kinds import StateKind
from preheat.cache.device.state_offload import CheckpointQueue, HeldCheckpoint
from preheat.cache.eviction.tier_table import TierTable
from preheat.cache.index.checkpoints import (
    Checkpoint,
    checkpoints_along,
    rank_checkpoints,
)
from preheat.cache.index.tree import Match, Node
from preheat.cache.tiers.base import AnyTier
from preheat.cache.write_options import Retention
from preheat.identity import Namespace
from preheat.utils.units import GIB, MIB

_LARGE_CHECKPOINT_BYTES = 4 * MIB  # Up to this size, every checkpoint is offloaded, and none is deferred.
_DEFERRAL_SECONDS = 30.0
_MAX_DEFERRED_BYTES = 4 * GIB  # This bounds what a shutdown has to write.
_HEADROOM_SHARE = 4  # Deferred checkpoints leave at least one in this many blocks to new sequences.


class StatePool:
    """The pool hands out blocks, and evicts checkpoints to do so. Its callers hold the cache's lock."""

    def __init__(self, context: CacheContext, tiers: Sequence[AnyTier], kind: StateKind, token_bytes: int) -> None:
        self.context = context
        self.kind = kind
        self.token_bytes = token_bytes
        """One token takes this many bytes in the model's pages, against which a checkpoint's size is weighed."""
        self.table: TierTable[HeldCheckpoint] = TierTable(context, len(kind.blocks) * kind.block_bytes)
        """A checkpoint is evicted whole, so only its first part is listed here."""
        self.table.slow_to_evict = _Matching(lambda node: self._is_unsaved(self.table.locations[node]))
        self.blocks = Blocks(kind.blocks, lambda tenant, count: self.table.charge(tenant, count * kind.block_bytes))
        self.offload = CheckpointQueue(context, tiers, kind)
        self.deferred: dict[HeldCheckpoint, float] = {}
        """Each of these checkpoints joins the `offload` queue at this time, or sooner. The oldest comes first."""
        self.needs_offload = False
        """This is set when blocks were refused that offloading would free. The scheduler resets it."""
        self._tiers = tiers
        self._held_parts: set[Node] = set()

    def along(self, namespace: Namespace, tokens: bytes, match: Match, *, in_any_tier: bool) -> Iterator[Checkpoint]:
        """Yields the checkpoints inside a match, the deepest first: those in any tier, or only those in this pool."""
        is_usable = self.context.usable_filter(None if in_any_tier else self._held_parts)
        return checkpoints_along(self.context, namespace, tokens, match.nodes, match.length, is_usable)

    # Blocks.

    def has_room_to_run(self, count: int) -> bool:
        """Says whether running sequences may hold so many more blocks."""
        return self.blocks.in_use.total() + count <= self.kind.max_running_blocks

    def allocate(self, tenant: str, count: int, *, may_wait: bool) -> list[int] | None:
        """Returns blocks for a running sequence, or None if others hold too many.

        If the sequence `may_wait`, it also gets None in place of a checkpoint that is about to be offloaded.
        """
        if not self.has_room_to_run(count):
            return None
        if not self._make_room(tenant, count, lambda victim: not self._awaits_offload(victim), must_fit=True):
            if may_wait and self._hurry_offload():
                return None
            if not self._make_room(tenant, count, lambda victim: True, must_fit=True):
                return None
        return self._take_to_run(tenant, count)

    def allocate_spare(self, tenant: str, count: int) -> list[int]:
        """Returns up to so many blocks that a running sequence can do without. No unsaved checkpoint goes for them."""

        def may_evict(victim: HeldCheckpoint) -> bool:
            is_needed = self._is_unsaved(victim) or self._has_only_copy_of_pin(victim)
            return not is_needed and self.blocks.count_idle(victim.blocks) > 0

        if not self._make_room(tenant, count, may_evict, must_fit=False):
            self._hurry_offload()
        return self._take_to_run(tenant, min(count, len(self.blocks.free)))

    def allocate_for_checkpoint(self, tenant: str, saved_tokens: int) -> list[int] | None:
        """Returns one block for a new checkpoint. An unsaved one goes for it only if that saves fewer tokens."""

        def may_evict(victim: HeldCheckpoint) -> bool:
            is_worth_more = self._is_unsaved(victim) and victim.saved_tokens >= saved_tokens
            return not is_worth_more and not self._has_only_copy_of_pin(victim)

        return self.blocks.take(tenant, 1) if self._make_room(tenant, 1, may_evict, must_fit=False) else None

    def trim(self, tenant: str, max_bytes: int) -> None:
        """Evicts a tenant's checkpoints until it has at most so many bytes here, or only its running sequences'."""
        victims = self.table.victims_of(tenant)
        while self.table.bytes_by_tenant[tenant] > max_bytes and (victim := next(victims, None)):
            self.drop(victim)

    # Checkpoints.

    def add(self, checkpoint: HeldCheckpoint) -> None:
        """Keeps a checkpoint, in place of any with the same parts. It takes over a reference to each of its blocks."""
        first_part = checkpoint.parts[0]
        for part in checkpoint.parts:
            self.context.index.retain(part)
        if first_part in self.table.locations:
            self.drop(first_part)
        self.table.add(first_part, checkpoint)
        self._held_parts.update(checkpoint.parts)
        self.context.mark_used(checkpoint.parts)

    def drop(self, first_part: Node) -> None:
        """Removes a checkpoint without offloading it."""
        checkpoint = self.table.remove(first_part)
        self._cancel_offload(checkpoint)
        self._held_parts.difference_update(checkpoint.parts)
        self.blocks.release(checkpoint.tenant, checkpoint.blocks)
        for part in checkpoint.parts:
            self.context.index.release(part)

    def holds(self, checkpoint: HeldCheckpoint) -> bool:
        return self.table.locations.get(checkpoint.parts[0]) is checkpoint

    def set_expendable(self, parts: Sequence[Node], is_expendable: bool) -> None:
        """Sets whether a checkpoint is among the first of its tenant's to leave the device, if it is there."""
        if held := self.table.locations.get(parts[0]):
            held.is_expendable = is_expendable
            if is_expendable:
                self.table.mark_expendable(parts[:1])
            else:
                self.table.unmark_expendable(parts[:1])

    def rank(self, checkpoints: Sequence[Checkpoint], needed: Collection[int], retention: Retention) -> None:
        """Renews those of a prompt's checkpoints that serve the `needed` positions, and marks the expendable ones.

        One at which several conversations part is needed too.
        """
        needed = {*needed, *(checkpoint.position for checkpoint in checkpoints if _is_at_fork(checkpoint))}
        serving, expendable = rank_checkpoints(
            self.context, self._tiers, checkpoints, needed, self.token_bytes, retention
        )
        for checkpoint in serving:
            self.set_expendable(checkpoint.parts, False)
        for checkpoint in expendable:
            self.set_expendable(checkpoint.parts, True)
        for checkpoint in (*serving, *expendable):
            held = self.table.locations.get(checkpoint.parts[0])
            if held and (self._awaits_offload(held) or not held.is_expendable):
                self.queue_for_offload(held)

    def supersede_turn(self, source: HeldCheckpoint, prompt_length: int) -> None:
        """Cancels the deferred offloads of a turn, if the prompt that resumes from `source` is the next turn's.

        That prompt's lease queues `source` again when it is released, unless a later checkpoint then serves as well.
        """
        turn = source.turn
        if turn is None or prompt_length <= turn.prompt_length:
            return
        source.turn = None
        self.deferred.pop(source, None)
        for checkpoint in [each for each in self.deferred if each.turn is turn and not self._is_pinned(each)]:
            del self.deferred[checkpoint]
            self.set_expendable(checkpoint.parts, True)

    # Offloading.

    def queue_for_offload(self, checkpoint: HeldCheckpoint) -> None:
        """Has a checkpoint copied to the lower tiers, unless it is large and expendable.

        The copy is deferred if the checkpoint is larger than the pages that it saves, since `rank` will find it
        expendable as soon as its conversation has a later one.
        """
        size = self.kind.stored_bytes(checkpoint.position)
        is_large = size > _LARGE_CHECKPOINT_BYTES
        if is_large and checkpoint.is_expendable and not self._is_pinned(checkpoint):
            self._cancel_offload(checkpoint)
            return
        if checkpoint.is_new or self._awaits_offload(checkpoint):
            return
        if is_large and size > checkpoint.saved_tokens * self.token_bytes and self.offload.is_wanted(checkpoint):
            self.deferred[checkpoint] = self.context.clock() + _DEFERRAL_SECONDS
        else:
            self.offload.add(checkpoint)

    def end_due_deferrals(self) -> None:
        """Queues the deferred checkpoints that have waited for long enough, or whose blocks will soon be needed."""
        while self.deferred and (next(iter(self.deferred.values())) <= self.context.clock() or self._defers_too_much()):
            self._end_oldest_deferral()

    def end_all_deferrals(self) -> None:
        while self.deferred:
            self._end_oldest_deferral()

    def _end_oldest_deferral(self) -> None:
        oldest = next(iter(self.deferred))
        del self.deferred[oldest]
        self.offload.add(oldest)

    def _defers_too_much(self) -> bool:
        """Says whether a new sequence might have to wait for a deferred checkpoint, or a shutdown take too long."""
        if sum(self.kind.stored_bytes(checkpoint.position) for checkpoint in self.deferred) > _MAX_DEFERRED_BYTES:
            return True
        new = [each for each in self.table.locations.values() if each.is_new and not each.is_expendable]
        unsaved_blocks = {block for checkpoint in (*self.deferred, *new) for block in checkpoint.blocks}
        all_blocks = len(self.kind.blocks)
        headroom = all_blocks - self.blocks.in_use.total() - self.blocks.count_idle(unsaved_blocks)
        return headroom < max(self.kind.request_blocks, all_blocks // _HEADROOM_SHARE)

    def _hurry_offload(self) -> bool:
        """Asks for offloading to go first, since blocks are wanted. Returns whether there is anything to offload."""
        while self.deferred and not self.offload:
            self._end_oldest_deferral()
        self.needs_offload |= bool(self.offload)
        return bool(self.offload)

    def _cancel_offload(self, checkpoint: HeldCheckpoint) -> None:
        self.deferred.pop(checkpoint, None)
        self.offload.discard(checkpoint)

    # Eviction.

    def _take_to_run(self, tenant: str, count: int) -> list[int]:
        blocks = self.blocks.take(tenant, count)
        self.blocks.start_using(tenant, blocks)
        return blocks

    def _make_room(
        self, tenant: str, count: int, may_evict: Callable[[HeldCheckpoint], bool], *, must_fit: bool
    ) -> bool:
        """Evicts until so many blocks are free, from the tenants that are furthest over their shares.

        Unless the blocks must fit, it takes nothing from a tenant that is less far over than this one would be.
        """
        table = self.table
        while len(self.blocks.free) < count:
            usage = table.bytes_by_tenant.copy()
            usage[tenant] += (count - len(self.blocks.free)) * self.kind.block_bytes
            shares = table.shares(set(usage))
            owners = sorted(usage, key=lambda owner: (shares[owner] - usage[owner], owner != tenant))
            if not must_fit:
                del owners[owners.index(tenant) + 1 :]
            victims = (table.victims_of(owner, lambda node: may_evict(table.locations[node])) for owner in owners)
            victim = next(chain.from_iterable(victims), None)
            if victim is None:
                return False
            self.drop(victim)
        return True

    def _is_unsaved(self, checkpoint: HeldCheckpoint) -> bool:
        return checkpoint.is_new or self._awaits_offload(checkpoint)

    def _awaits_offload(self, checkpoint: HeldCheckpoint) -> bool:
        return checkpoint in self.offload or checkpoint in self.deferred

    def _is_pinned(self, checkpoint: HeldCheckpoint) -> bool:
        return checkpoint.parts[0].pinned_until > self.context.clock()

    def _has_only_copy_of_pin(self, checkpoint: HeldCheckpoint) -> bool:
        """Says whether evicting a checkpoint would break a pin."""
        if not self._is_pinned(checkpoint):
            return False
        return not all(any(part in tier.table.locations for tier in self._tiers) for part in checkpoint.parts)


class _Matching:
    """This is a container of the nodes that pass a test."""

    def __init__(self, test: Callable[[Node], bool]) -> None:
        self._test = test

    def __contains__(self, node: object) -> bool:
        return isinstance(node, Node) and self._test(node)


def _is_at_fork(checkpoint: Checkpoint) -> bool:
    """Says whether several prompts go on differently from a checkpoint's page.

    One conversation alone can do so in two ways: with its reply as it was generated, and as the template rewrites it.
    """
    page = checkpoint.parts[0].parent
    assert page
    return len(page.children) > 2 and not page.children[2].is_checkpoint  # Labels are sorted after all pages.
