"""`Blocks` counts the references to a state pool's blocks, which running sequences and checkpoints share."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Sequence


class Blocks:
    """A block is free once nothing refers to it. Only one tenant refers to it at a time, and pays for it once."""

    def __init__(self, numbers: range, charge: Callable[[str, int], None]) -> None:
        """`charge` is told how many more blocks a tenant has, which may be a negative number."""
        self.free = list(numbers)
        """This is a heap. Handing out the lowest first keeps a window's pages adjacent."""
        self.in_use: Counter[str] = Counter()
        """This counts, for each tenant, the blocks that its running sequences hold."""
        self._charge = charge
        self._references: Counter[int] = Counter()
        self._running_references: Counter[int] = Counter()

    def count_idle(self, blocks: Iterable[int]) -> int:
        """Counts those of these blocks that no running sequence holds."""
        return sum(block not in self._running_references for block in blocks)

    def take(self, tenant: str, count: int) -> list[int]:
        """Returns free blocks, each with one reference that is no running sequence's."""
        blocks = [heapq.heappop(self.free) for _ in range(count)]
        self.retain(blocks)
        self._charge(tenant, count)
        return blocks

    def retain(self, blocks: Sequence[int]) -> None:
        self._references.update(blocks)

    def release(self, tenant: str, blocks: Sequence[int]) -> None:
        freed = _count_down(self._references, blocks)
        for block in freed:
            heapq.heappush(self.free, block)
        self._charge(tenant, -len(freed))

    def start_using(self, tenant: str, blocks: Sequence[int]) -> None:
        """Notes that one reference to each of these blocks is a running sequence's."""
        self.in_use[tenant] += self.count_idle(blocks)
        self._running_references.update(blocks)

    def stop_using(self, tenant: str, blocks: Sequence[int]) -> None:
        """Undoes `start_using`, and releases those references."""
        self.in_use[tenant] -= len(_count_down(self._running_references, blocks))
        self.release(tenant, blocks)


def _count_down(counts: Counter[int], blocks: Iterable[int]) -> list[int]:
    """Takes one off each block's count, and returns the blocks that have none left."""
    at_zero = []
    for block in blocks:
        if left := counts.pop(block) - 1:
            counts[block] = left
        else:
            at_zero.append(block)
    return at_zero
