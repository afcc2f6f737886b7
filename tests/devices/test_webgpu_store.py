"""The GPU's recurrent states, DeltaNet and windows, at shapes and limits that the contract's tests do not reach."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from preheat.devices.batch import Batch, SequenceChunk
from preheat.devices.uniform import UniformSpec, UnsupportedSpec
from preheat.devices.webgpu import states
from preheat.devices.webgpu.attention import prefill_tiling
from preheat.devices.webgpu.context import Context
from preheat.devices.webgpu.device import GpuDevice
from preheat.devices.webgpu.plan import Planner
from preheat.kv_layout import NULL_PAGE, PAGE_SIZE, pages_for
from preheat.kv_spec import AttentionSpec, CacheSpec, ConvolutionSpec, DeltaNetSpec
from preheat.utils.units import MIB
from tests.devices.test_webgpu import WEBGPU_DEFAULTS
from tests.support.kernels import CPU, ONE_HEAD, assert_alike, normal, run_delta_net, store_of

# No size is a power of two, and a prefill spreads each head over two workgroups.
ODD_DELTA_NET = DeltaNetSpec(taps=3, key_heads=3, value_heads=3, key_size=12, value_size=40)


@pytest.fixture(scope="module")
def gpu(adapter):
    """A GPU with no higher limits than WebGPU promises, and no subgroups."""
    return GpuDevice(Context(adapter, WEBGPU_DEFAULTS, subgroups=False))


def test_delta_net_agrees_with_the_cpu_around_the_ends_of_its_blocks(gpu):
    steps = [(8, 9, 1), (1, 1, 1), (2, 16, 7)]
    assert_alike(run_delta_net(gpu, ODD_DELTA_NET, steps), run_delta_net(CPU, ODD_DELTA_NET, steps))


@pytest.mark.parametrize("length", [1, 3], ids=["decode", "prefill"])
def test_a_sequence_of_nans_spoils_no_other(gpu, length):
    spoilt_rows = range(length, 2 * length)
    result, *spoilt_states = run_delta_net(gpu, ODD_DELTA_NET, [(length,) * 3], spoilt_rows=spoilt_rows)
    clean_result, *clean_states = run_delta_net(gpu, ODD_DELTA_NET, [(length,) * 3])
    assert np.isnan(result[spoilt_rows]).all()
    np.testing.assert_array_equal(np.delete(result, spoilt_rows, 0), np.delete(clean_result, spoilt_rows, 0))
    np.testing.assert_array_equal(spoilt_states[1:], clean_states[1:])


def test_sequences_that_share_a_state_leave_the_other_states_alone(gpu):
    *_, first, _, last = run_delta_net(gpu, ODD_DELTA_NET, [(2,) * 64, (1,) * 64], state_indices=[1] * 64)
    untouched = run_delta_net(gpu, ODD_DELTA_NET, [])
    np.testing.assert_array_equal([first, last], untouched[::2])


def test_delta_net_heads_that_the_kernels_lack_are_refused(gpu):
    with pytest.raises(UnsupportedSpec, match="has 256 dimensions"):
        store_of(gpu, ONE_HEAD, DeltaNetSpec(4, 1, 1, 128, 256))


def test_a_store_has_as_many_states_as_one_layers_buffer_holds(adapter):
    gpu = GpuDevice(Context(adapter, {"max-storage-buffer-binding-size": 8 * MIB}))
    layer = DeltaNetSpec(4, 16, 48, 128, 128)
    store = store_of(gpu, layer, ONE_HEAD, layer, layer, states=5)
    assert store.states == 2
    state = normal(0, 3 * layer.state_bytes // 4).view(np.uint8)
    store.write_state(0, 0, state)
    store.copy_state(0, 1)
    assert np.array_equal(store.read_state(1, 0, len(state))(), state)
    with pytest.raises(IndexError, match="has 2 recurrent states"):
        store.zero_state(2)


def test_other_threads_collect_states_in_several_transfers_while_the_store_changes(gpu, monkeypatch):
    monkeypatch.setattr(states, "_MAX_TRANSFER_BYTES", 1000)
    layer = ConvolutionSpec(3, 200)
    store = store_of(gpu, layer, ONE_HEAD, layer, states=2)
    written = normal(0, 40, 2 * layer.state_bytes // 4).view(np.uint8)
    with ThreadPoolExecutor(2) as threads:
        reads = []
        for state in written:
            store.write_state(0, 0, state)
            store.copy_state(0, 1)
            reads.append(threads.submit(store.read_state(1, 4, len(state))))
            gpu.download()
    np.testing.assert_array_equal([read.result() for read in reads], written[:, 4:])


def test_a_step_whose_windows_need_another_grid_does_not_have_the_shape_of_the_last(gpu):
    sliding = AttentionSpec(1, 1, 16, window=300, keeps_only_window=True)
    store = gpu.store(CacheSpec((ONE_HEAD, sliding)), 700, window_pages=2)
    table = [1] * 700
    # The global layer has all the KV splits that it can get. The window's keys fill two, two, and then three.
    first, second, third = (
        store.begin_step(Batch([SequenceChunk([0], start, table, True, window_table=table)])).shape_key
        for start in (10_300, 10_301, 10_400)
    )
    assert first == second != third


@pytest.mark.parametrize(
    "layer",
    [AttentionSpec(24, 4, 256), AttentionSpec(32, 4, 512), AttentionSpec(32, 16, 256, window=1024)],
    ids=["qwen3.5", "gemma4-global", "gemma4-sliding"],
)
@pytest.mark.parametrize("lengths", [[1], [1] * 64, [2048], [1] * 63 + [1985], [2] * 64])
def test_a_plan_at_published_shapes_fits_its_buffers(layer, lengths):
    start = 200_000
    table = list(range(pages_for(start + max(lengths))))
    if layer.window:
        first_visible_page = (start - layer.window) // PAGE_SIZE
        table[:first_visible_page] = [NULL_PAGE] * first_visible_page
    shape = UniformSpec(CacheSpec((layer,), layer.window))
    tiling = prefill_tiling(layer.head_size, binding_limit=256 << 20)
    planner = Planner(shape, tiling, 2048, 64, 200 if layer.window else len(table))
    plan = planner.plan(Batch([SequenceChunk([0] * length, start, table, True) for length in lengths]))
    assert len(plan.words) <= planner.max_words
    # The header of 7 words is followed by a record of 5 for each row, which ends with the row's KV splits.
    assert plan.rows <= sum(plan.words[7 : 7 + 5 * plan.rows][4::5]) <= planner.max_splits
