"""Gives the least time in which a card could compute a step, for each kind of work in it.

A kind of work is bound by the bytes that it must move or by its arithmetic, whichever takes longer. Activations are
not counted, and keys that sequences share are read once.
"""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from preheat.backends.embedded.weights import ModelWeights
from preheat.backends.embedded.weights.files import TensorFiles, weight_files
from preheat.backends.embedded.weights.footprint import text_tensors
from preheat.devices.batch import Batch
from preheat.kv_layout import PAGE_SIZE, pages_for
from preheat.kv_spec import AttentionSpec, CacheSpec, DeltaNetSpec

PRODUCTS, EXPERTS, ATTENTION, DELTA_NET = "products", "experts", "attention", "DeltaNet"

_TERABYTES_A_SECOND = {"H100": 3.35, "H200": 4.8}
_TENSOR_CORE_TERAFLOPS = 990  # Both cards have these rates. wgpu cannot use the tensor cores.
_FLOAT32_TERAFLOPS = 67
_KV_ELEMENT_BYTES = 2
_DELTA_NET_PRODUCTS = 3  # A token reads the memory with its key, adds to it, and reads it with its query.
_SCALES_AND_ZEROS = re.compile(r"(scale|scale_inv|scales|zero_point|qzeros|g_idx|shape)$")
_AFTER_MIXING = re.compile(r"\.(mlp|feed_forward|o_proj|out_proj)\.")


class Peaks(NamedTuple):
    """A card's published rates."""

    terabytes_a_second: float
    teraflops: float


def published_peaks(device_name: str) -> Peaks | None:
    """Returns the peaks of a device's card, if they are known."""
    teraflops = _TENSOR_CORE_TERAFLOPS if device_name.startswith("cuda") else _FLOAT32_TERAFLOPS
    return next((Peaks(rate, teraflops) for card, rate in _TERABYTES_A_SECOND.items() if card in device_name), None)


@dataclass
class Work:
    moved_bytes: float = 0
    multiply_adds: float = 0

    def milliseconds(self, peaks: Peaks) -> float:
        return max(self.moved_bytes / peaks.terabytes_a_second, 2 * self.multiply_adds / peaks.teraflops) / 1e9


class Roofline:
    """Counts a step's work from the checkpoint's headers and the model's cache spec."""

    def __init__(self, weights: ModelWeights, spec: CacheSpec) -> None:
        self._spec = spec
        config = weights.config.get("text_config", weights.config)
        experts = config.get("num_experts") or config.get("num_local_experts")
        self._expert_share = config["num_experts_per_tok"] / experts if experts else 0
        # This is one row's work in the matrices, by its kind and by whether only logit rows need it.
        self._matrices: dict[tuple[str, bool], Work] = defaultdict(Work)

        tensors = text_tensors(TensorFiles(weights.folder, weight_files(weights.folder)), weights.config)
        head = "lm_head." if any("lm_head." in tensor.name for tensor in tensors) else "embed_tokens."
        last_layer = len(spec.layers) - 1
        for tensor in tensors:
            found = re.search(r"\blayers\.(\d+)\.", tensor.name)
            is_used = int(found[1]) <= last_layer if found else head in tensor.name
            if not is_used or len(tensor.shape) < 2:
                continue
            is_for_logits = not found or (int(found[1]) == last_layer and bool(_AFTER_MIXING.search(tensor.name)))
            work = self._matrices[EXPERTS if ".experts." in tensor.name else PRODUCTS, is_for_logits]
            work.moved_bytes += tensor.byte_count
            if not _SCALES_AND_ZEROS.search(tensor.name):
                is_packed = weights.quantization and tensor.dtype == "I32"
                work.multiply_adds += math.prod(tensor.shape) * (
                    32 // weights.quantization.packed_bits if is_packed else 1
                )

    def work(self, batch: Batch) -> dict[str, Work]:
        """Returns the step's work by its kind. Rows are taken to choose their experts evenly and at random."""
        kinds: dict[str, Work] = defaultdict(Work)
        for (kind, is_for_logits), matrices in self._matrices.items():
            rows = len(batch.logit_rows if is_for_logits else batch.tokens)
            share = self._expert_share if kind == EXPERTS else 1
            kinds[kind].moved_bytes += matrices.moved_bytes * (1 - (1 - share) ** rows)
            kinds[kind].multiply_adds += matrices.multiply_adds * share * rows
        for layer in self._spec.layers:
            if isinstance(layer, AttentionSpec):
                _add_attention(kinds[ATTENTION], layer, batch)
            elif isinstance(layer, DeltaNetSpec):
                kinds[DELTA_NET].moved_bytes += 2 * layer.state_bytes * len(batch.chunks)
                memory_size = layer.value_width * layer.key_size
                kinds[DELTA_NET].multiply_adds += _DELTA_NET_PRODUCTS * memory_size * len(batch.tokens)
        return dict(kinds)


def _add_attention(work: Work, layer: AttentionSpec, batch: Batch) -> None:
    window = layer.window or max(chunk.end for chunk in batch.chunks)
    pages: set[int] = set()
    for chunk in batch.chunks:
        pages.update(chunk.page_table[max(chunk.start - window + 1, 0) // PAGE_SIZE : pages_for(chunk.end)])
    work.moved_bytes += len(pages) * PAGE_SIZE * 2 * layer.kv_width * _KV_ELEMENT_BYTES
    work.multiply_adds += 2 * layer.query_width * sum(min(position + 1, window) for position in batch.positions)
