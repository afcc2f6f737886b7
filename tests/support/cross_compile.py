"""Compiles every kernel that the CUDA device would launch on a card, on a machine that has none.

`python -m tests.support.cross_compile 86` prints each kernel's name and spare shared memory as a line of JSON. It is a
program of its own, since Triton decides when it is imported whether it compiles or interprets.
"""

import json
import sys

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from preheat.devices.base import DeltaNetWeights, Norm, Routing
from preheat.devices.batch import Batch, SamplingStep, SequenceChunk
from preheat.devices.cuda.context import Card, Context, InterpretedContext
from preheat.devices.cuda.device import GRAPH_ROWS, CudaDevice
from preheat.devices.cuda.experts import CudaExperts
from preheat.devices.cuda.linear import unpack
from preheat.devices.cuda.sampling import CudaSampler
from preheat.devices.cuda.tiling import attention_tiles, matmul_tiles
from preheat.devices.cuda.weights import CudaMatrix, Packing
from preheat.kv_spec import AttentionSpec, CacheSpec, ConvolutionSpec, DeltaNetSpec
from preheat.rope import Rope

CARDS = {
    80: Card("A100", (8, 0), multiprocessors=108),
    86: Card("RTX 3060", (8, 6), multiprocessors=28),
    89: Card("RTX 4090", (8, 9), multiprocessors=128),
    90: Card("H100", (9, 0), multiprocessors=132),
}
SHARED_MEMORY = {(8, 0): 163 << 10, (8, 6): 99 << 10, (8, 9): 99 << 10, (9, 0): 227 << 10}  # for one program
# These are the outputs and inputs of SmolLM2-135M's and Llama 3 8B's layers.
MATRICES = [(960, 576), (3072, 576), (576, 1536), (6144, 4096), (28672, 4096), (4096, 14336)]
ATTENTION = [
    AttentionSpec(9, 3, 64, rope=Rope()),
    AttentionSpec(32, 8, 128, rope=Rope()),
    AttentionSpec(28, 4, 128, window=4096, rope=Rope()),
    AttentionSpec(24, 4, 256, rope=Rope()),  # Qwen3.5-27B's
]
LARGEST_ATTENTION = AttentionSpec(32, 4, 512, rope=Rope())  # that of Gemma 4 31B's global layers
DELTA_NET = DeltaNetSpec(taps=4, key_heads=16, value_heads=48, key_size=128, value_size=128)  # Qwen3.5-27B's


class AbsentDriver:
    """Tells Triton which card to compile for."""

    def __init__(self, architecture):
        self.get_current_target = lambda: GPUTarget("cuda", architecture, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


class CompilingContext(InterpretedContext):
    """Has its tensors on the host, and compiles each kernel in place of launching it."""

    elements_per_program = Context.elements_per_program

    def __init__(self, card):
        Context.__init__(self, card)
        self.compiled = set()

    def launch(self, kernel, grid, *arguments, **constants):
        binary = kernel.warmup(*arguments, grid=grid, **constants, PDL=self.uses_pdl, launch_pdl=self.uses_pdl)
        if binary.hash not in self.compiled:
            self.compiled.add(binary.hash)
            spare_bytes = SHARED_MEMORY[self.card.capability] - binary.metadata.shared
            line = {"kernel": kernel.__name__, "spare_shared_memory": spare_bytes, "constants": constants}
            # Triton has put a computed operand of a product into shared memory.
            line["stages_operand"] = "ttg.local_alloc %" in binary.asm["ttgir"]
            print(json.dumps(line), flush=True)


def launch_products(device):
    """Launches a product for each choice of tiles, with each of the two largest epilogues."""
    context = device.context
    cases = {
        matmul_tiles(context.card, rows, outputs, inputs): (rows, outputs, inputs)
        for outputs, inputs in MATRICES
        for rows in GRAPH_ROWS
    }
    for rows, outputs, inputs in cases.values():
        x = context.empty(rows, inputs, dtype=torch.float16)
        weights = context.empty(outputs, inputs, dtype=torch.float16)
        device.linear(x, CudaMatrix(weights, None, gated=True), activation="silu")
        device.linear(x, CudaMatrix(weights, context.empty(outputs), False), residual=context.empty(rows, outputs))


def empty_packed_matrix(context, outputs, inputs, code_format, group_size, *, has_zeros=False, gated=False):
    codes = context.empty(inputs // (64 if code_format == "int4" else 32), outputs, 8, dtype=torch.int32)
    scales = context.empty(inputs // group_size, outputs, dtype=torch.float16)
    return CudaMatrix(codes, None, gated, Packing(code_format, inputs, scales, scales if has_zeros else None, 0.5))


def launch_quantized_products(device):
    """Launches Qwen3.5-27B's down projection with the smallest tiles, and with those that take most shared memory."""
    context = device.context
    for rows, *scheme in [(1, "fp8", 128), (64, "int4", 32), (128, "int4", 128), (256, "int4", 32)]:
        matrix = empty_packed_matrix(context, 5120, 17408, *scheme, has_zeros=rows > 1)
        device.linear(context.empty(rows, 17408, dtype=torch.float16), matrix, residual=context.empty(rows, 5120))
    unpack(context, matrix, context.empty(5120, 17408, dtype=torch.float16))


def launch_experts(device):
    """Launches a layer of Qwen3-30B-A3B, with one matrix quantized and one not."""
    context = device.context
    gate_and_up = empty_packed_matrix(context, 128 * 1536, 2048, "int8", 128, gated=True)
    down = CudaMatrix(context.empty(128 * 2048, 768, dtype=torch.float16), None, False)
    experts = CudaExperts.of(context, gate_and_up, down, 128)
    for rows in (1, GRAPH_ROWS[-1]):
        x = context.empty(rows, 2048)
        device.mix_experts(x, context.empty(rows, 128), experts, Routing(8, renormalizes=True), x)


def launch_attention(device):
    context = device.context
    # The largest heads are slow to compile. The other cards take the RTX 3060's tiles, and have as much room or more.
    largest = [LARGEST_ATTENTION] if context.card in (CARDS[86], CARDS[90]) else []
    for spec in ATTENTION + largest:
        store = device.store(CacheSpec((spec,)), 2)
        head_norm = Norm(context.empty(3 if spec in largest else 2, spec.head_size), 1e-6)
        cases = {attention_tiles(context.card, rows * spec.group_size, spec.head_size): rows for rows in GRAPH_ROWS}
        for rows in cases.values():
            qkv = context.empty(rows, spec.query_width + 2 * spec.kv_width)
            store.begin_step(Batch([SequenceChunk([0] * rows, 0, [0] * rows, True)])).attention(qkv, 0, head_norm)
        store.write_pages([0], store.read_pages([0], [16])())


def launch_delta_net(device):
    """Launches a layer for a decode step and for a prefill step."""
    empty, spec = device.context.empty, DELTA_NET
    store = device.store(CacheSpec((ATTENTION[0], spec)), 1, states=1)
    norm = Norm(empty(spec.value_size), 1e-6)
    weights = DeltaNetWeights(empty(spec.taps, spec.convolved_width), empty(2, spec.value_heads), norm)
    for rows in (1, 64):
        step = store.begin_step(Batch([SequenceChunk([0] * rows, 0, [0] * rows, True)]))
        step.delta_net(
            empty(rows, spec.convolved_width + spec.value_width), empty(rows, 2 * spec.value_heads), 1, weights
        )


def launch_the_rest(device):
    context = device.context
    store = device.store(CacheSpec((ATTENTION[0], ConvolutionSpec(3, 2048))), 2, states=1)
    step = store.begin_step(Batch([SequenceChunk([0], 0, [0], True)]))
    x = step.embed(device.matrix(np.zeros((2, 4096), np.float16)))
    device.soft_cap(device.reorder_columns(x, context.empty(4096)), 30)
    device.rms_norm(step.select_rows(x), Norm(context.empty(4096), 1e-6))
    step.short_conv(context.empty(1, 3 * 2048), 1, context.empty(4, 2048))
    sampler = CudaSampler(context, store.sampled_tokens)
    sampler.upload([SamplingStep(151669)], 1)
    sampler.launch(context.empty(1, 151936))


if __name__ == "__main__":
    architecture = int(sys.argv[1])
    triton.runtime.driver.set_active(AbsentDriver(architecture))
    device = CudaDevice(CompilingContext(CARDS[architecture]))
    device.max_batch_tokens = GRAPH_ROWS[-1]
    launch_products(device)
    launch_quantized_products(device)
    launch_experts(device)
    launch_attention(device)
    launch_delta_net(device)
    launch_the_rest(device)
