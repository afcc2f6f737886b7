"""These tests check the choice between loading and computing, at the speeds of real GPUs and sizes of real models."""

from types import SimpleNamespace

import pytest

from preheat.cache import CostModel
from preheat.cache.tiers.base import TierRead
from preheat.cache.tiers.cost_model import plan_reads
from preheat.cache.tiers.read_rate import ReadRate
from preheat.kv_layout import PAGE_SIZE, RowLayout
from preheat.utils import throughput
from preheat.utils.units import KIB, MIB

LAYOUT_1B = RowLayout("f16", ((16 * KIB, 16 * KIB),))
LAYOUT_8B = RowLayout("f16", ((64 * KIB, 64 * KIB),))
TENSOR_CORES = [(LAYOUT_1B, 190_000), (LAYOUT_8B, 35_000)]
SHADERS = [(LAYOUT_1B, 14_700), (LAYOUT_8B, 2_570)]
HOUR = 3600


class PlannedTier:
    """This tier has every page, and plans reads that are never started. Without a read rate, it stands for RAM."""

    def __init__(self, read_rate=None):
        self.read_rate = read_rate
        self.table = SimpleNamespace(locations=range(1 << 20))

    def reads(self, nodes, layout):
        runs = [nodes[start : start + layout.run_pages] for start in range(0, len(nodes), layout.run_pages)]
        seconds_per_page = self.read_rate.seconds_for(PAGE_SIZE * layout.token_bytes) if self.read_rate else 0
        return [TierRead(self, run, len(run) * seconds_per_page, None) for run in runs]

    def note_declined(self, reads):
        pass


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(throughput, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def seeded(tokens_per_second):
    cost_model = CostModel()
    cost_model.compute.record(2048, 2048 / tokens_per_second)
    return cost_model


def measured_at(bytes_per_second):
    """Returns a tier outside the process, which has just been opened if its speed is None."""
    read_rate = ReadRate(8)
    if bytes_per_second:
        read_rate.record(256 * MIB, 256 * MIB / bytes_per_second)
    return PlannedTier(read_rate)


def tokens_loaded(tier, layout, cost_model, tokens=8192):
    reads = plan_reads([tier], list(range(tokens // PAGE_SIZE)), tokens, layout, cost_model)
    return sum(len(read.nodes) for read in reads) * PAGE_SIZE


@pytest.mark.parametrize(("layout", "tokens_per_second"), TENSOR_CORES + SHADERS)
def test_ram_is_loaded_from_the_first_request(layout, tokens_per_second):
    assert tokens_loaded(PlannedTier(), layout, seeded(tokens_per_second)) == 8192


@pytest.mark.parametrize("bytes_per_second", [None, 0.9e9, 2.5e9])
@pytest.mark.parametrize("tokens", [256, 8192])
def test_a_disk_is_read_only_where_the_gpu_is_slower(bytes_per_second, tokens):
    disk = measured_at(bytes_per_second)
    loaded = [tokens_loaded(disk, layout, seeded(speed), tokens) for layout, speed in TENSOR_CORES + SHADERS]
    assert loaded == [0, 0, tokens, tokens]


def test_an_idle_server_forgets_neither_how_fast_it_computes_nor_how_slow_a_tier_is(clock):
    cost_model = seeded(14_700)
    slow_network = measured_at(0.11e9)
    clock.now += 24 * HOUR
    assert tokens_loaded(slow_network, LAYOUT_1B, cost_model) == 0


def test_short_turns_do_not_make_a_long_prefill_look_slow(clock):
    cost_model = seeded(190_000)
    for _ in range(HOUR):
        clock.now += 1
        cost_model.compute.record(64, 0.0017)
    assert tokens_loaded(measured_at(2.5e9), LAYOUT_1B, cost_model) == 0


def test_ram_is_tried_again_soon_after_an_upload_stalls(clock):
    cost_model = seeded(190_000)
    cost_model.upload.record(256 * MIB, 4)
    assert tokens_loaded(PlannedTier(), LAYOUT_1B, cost_model) == 0
    clock.now += 60
    assert tokens_loaded(PlannedTier(), LAYOUT_1B, cost_model) == 8192
