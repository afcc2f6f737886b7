"""The cache knows which prefixes are stored, for whom, and where. It knows nothing of HTTP, wgpu or models.

The names here are its whole public interface: the rest of preheat imports nothing below them.

- The gateway calls `open_cache`, and gets a `Cache`, whose `prefixes` are a `PrefixCache`, and whose `purger` is a
  `Purger`.
- A request brings `WriteOptions` and a `PurgeToken`, and learns a `LookupResult`. Its `Exchange` guides eviction.
- An engine that computes in the cache's memory adds a `PagePool`, and acquires a `Lease` or a `PendingLoad`. A
  `StateKind` describes what it can keep only at checkpoints.
- An engine with memory of its own copies state in and out through a connector.
- The command line reads a `SnapshotFolder` with no server.

To read the package, start with `index/tree.py` and `prefix_cache.py`. `device/` is the top tier and `tiers/` has those
below it. `eviction/` chooses what a full tier gives up, and `snapshot/` is the stored format.
"""

from preheat.cache.cache import Cache, open_cache
from preheat.cache.connectors.checkpoint import CheckpointConnector
from preheat.cache.connectors.encoder import EncoderConnector
from preheat.cache.connectors.loading import Load, LoadFailed
from preheat.cache.connectors.paged import PagedConnector
from preheat.cache.connectors.span_load import SpanLoad
from preheat.cache.connectors.spans import SpanConnector
from preheat.cache.connectors.whole_slots import WholeSlotReader
from preheat.cache.connectors.writing import WriteContext
from preheat.cache.device.lease import Lease
from preheat.cache.device.page_pool import PagePool
from preheat.cache.device.pending_load import PendingLoad
from preheat.cache.device.state_kinds import ConvolutionStates, RecurrentStates, SlidingWindows, StateKind
from preheat.cache.eviction.exchanges import Exchange
from preheat.cache.figures import Holdings
from preheat.cache.index.lookup import LookupResult
from preheat.cache.prefix_cache import PrefixCache
from preheat.cache.purge_token import PurgeToken
from preheat.cache.purger import Purger
from preheat.cache.snapshot.folder import FolderInUse, SnapshotFolder
from preheat.cache.tiers.cost_model import CostModel
from preheat.cache.tiers.registry import TIER_NAMES
from preheat.cache.write_options import Pin, Retention, WriteOptions

__all__ = [
    "TIER_NAMES",
    "Cache",
    "CheckpointConnector",
    "ConvolutionStates",
    "CostModel",
    "EncoderConnector",
    "Exchange",
    "FolderInUse",
    "Holdings",
    "Lease",
    "Load",
    "LoadFailed",
    "LookupResult",
    "PagePool",
    "PagedConnector",
    "PendingLoad",
    "Pin",
    "PrefixCache",
    "PurgeToken",
    "Purger",
    "RecurrentStates",
    "Retention",
    "SlidingWindows",
    "SnapshotFolder",
    "SpanConnector",
    "SpanLoad",
    "StateKind",
    "WholeSlotReader",
    "WriteContext",
    "WriteOptions",
    "open_cache",
]
