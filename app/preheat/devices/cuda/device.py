"""The card's weights, and its operations that treat every row alike."""

import logging
from collections.abc import Sequence

import numpy as np
import torch
from triton import cdiv

from preheat.devices.base import (
    Activation,
    AnyStore,
    Device,
    Floats,
    MatrixWeights,
    Norm,
    PendingRead,
    Routing,
    Stages,
    Weights,
)
from preheat.devices.batch import ScoredToken
from preheat.devices.cuda.context import Context, Tensor, cuda_errors
from preheat.devices.cuda.experts import CudaExperts, Mixture
from preheat.devices.cuda.kernels.elementwise import map_elements
from preheat.devices.cuda.kernels.rows import rms_norm
from preheat.devices.cuda.launcher import CudaLauncher
from preheat.devices.cuda.linear import Projector, require_shape
from preheat.devices.cuda.sampling import find_logprobs
from preheat.devices.cuda.store import CudaStore
from preheat.devices.cuda.tiling import unpacking_bytes
from preheat.devices.cuda.weights import CudaMatrix, load_matrix, load_weights
from preheat.kv_spec import CacheSpec
from preheat.utils.units import MIB

logger = logging.getLogger(__name__)

GRAPH_ROWS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, *range(256, 2049, 128))
"""A step is padded to one of these numbers of rows."""
_INTERPRETED_GRAPH_ROWS = (1, 4, 32, 64, 128, 256)
_RESERVED_BYTES = 768 * MIB  # for activations, logits and pages in transit
_WEIGHT_BYTES_PER_RESERVED_BYTE = 32  # A large model's activations need this much more.


class CudaDevice(Device[Tensor, CudaMatrix, Tensor, CudaExperts]):
    """A device whose tensors are PyTorch's, and whose operations queue Triton kernels.

    What goes into a matrix product or attention is rounded to float16, for the tensor cores. All sums, the residual
    stream and the logits are in float32.
    """

    weight_bytes = 2
    keeps_weights_packed = True
    kv_element_bytes = 2

    @cuda_errors
    def __init__(self, context: Context) -> None:
        self.name = f"cuda ({context.card.name})"
        self.context = context
        self._projector = Projector(context)
        if context.is_interpreted:
            # The interpreter is slow, and has nothing to compile, so it keeps the default warm-up.
            self._graph_rows: tuple[int, ...] = _INTERPRETED_GRAPH_ROWS
            self.max_sequences = 32
        else:
            self._graph_rows = GRAPH_ROWS
            self.max_sequences = 128
            # The largest graph comes first, so that the others fit into its memory.
            self.warm_up_batches = [
                (rows, 1) if rows <= self.max_sequences else (1, rows) for rows in reversed(GRAPH_ROWS)
            ]
        self.max_batch_tokens = self._graph_rows[-1]

    @cuda_errors
    def room_for_pages(self, weight_bytes: int) -> int:
        reserved = _RESERVED_BYTES + weight_bytes // _WEIGHT_BYTES_PER_RESERVED_BYTE
        return self.context.free_bytes() - weight_bytes - reserved - unpacking_bytes(self.context.card)

    @cuda_errors
    def matrix(self, weights: MatrixWeights, bias: Weights | None = None, *, gated: bool = False) -> CudaMatrix:
        return load_matrix(self.context, weights, bias, gated=gated)

    @cuda_errors
    def experts(self, gate_and_up: MatrixWeights, down: MatrixWeights, count: int) -> CudaExperts:
        gated = load_matrix(self.context, gate_and_up, None, gated=True, experts=count)
        return CudaExperts.of(self.context, gated, load_matrix(self.context, down, None, gated=False), count)

    @cuda_errors
    def vector(self, weights: Weights) -> Tensor:
        return load_weights(self.context, weights.astype(np.float32))

    @cuda_errors
    def store(self, spec: CacheSpec, pages: int, states: int = 0, window_pages: int = 0) -> CudaStore:
        return CudaStore(self.context, spec, pages, states, window_pages, self.max_batch_tokens, self.max_sequences)

    def launcher(self, model: Stages, store: AnyStore) -> CudaLauncher:
        assert isinstance(store, CudaStore)
        logger.info("Preparing the CUDA kernels. The first time for a model, compiling them takes a minute or two.")
        return CudaLauncher(model, store, self._graph_rows, self.max_sequences)

    @cuda_errors
    def release_unused_memory(self) -> None:
        self.context.release_unused_memory()

    @cuda_errors
    def linear(
        self,
        x: Tensor,
        matrix: CudaMatrix,
        norm: Norm[Tensor] | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        require_shape(x, len(x), matrix.shape[1])
        if residual is not None:
            require_shape(residual, len(x), matrix.result_width)
        x = self._normalize(x, norm, torch.float16) if norm else self._to_float16(x)
        return self._projector.launch(x, matrix, activation, residual)

    @cuda_errors
    def mix_experts(
        self, x: Tensor, router_logits: Tensor, experts: CudaExperts, routing: Routing, residual: Tensor
    ) -> Tensor:
        require_shape(x, len(x), experts.gate_and_up.shape[1])
        require_shape(router_logits, len(x), experts.size)
        require_shape(residual, *x.shape)
        return Mixture(self.context, experts, routing, len(x)).launch(x, router_logits, residual)

    @cuda_errors
    def rms_norm(self, x: Tensor, norm: Norm[Tensor]) -> Tensor:
        return self._normalize(x, norm, torch.float32)

    @cuda_errors
    def add(self, left: Tensor, right: Tensor) -> Tensor:
        require_shape(right, *left.shape)
        return self._map_elements("add", left, right)

    @cuda_errors
    def multiply(self, left: Tensor, right: Tensor) -> Tensor:
        if right.shape == (len(left), 1):
            return self._map_elements("multiply_by_column", left, right)
        require_shape(right, *left.shape)
        return self._map_elements("multiply", left, right)

    @cuda_errors
    def scale(self, x: Tensor, factor: float) -> Tensor:
        return self._map_elements("scale", x, float(factor))

    @cuda_errors
    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return self._map_elements("soft_cap", x, float(cap))

    @cuda_errors
    def reorder_columns(self, x: Tensor, order: Tensor) -> Tensor:
        require_shape(order, x.shape[1])
        return self._map_elements("reorder_columns", x, order, x.dtype)

    @cuda_errors
    def upload(self, rows: Floats) -> Tensor:
        return load_weights(self.context, rows)

    @cuda_errors
    def start_download(self, *tensors: Tensor) -> PendingRead:
        return self.context.start_download(*(tensor.float() for tensor in tensors))

    @cuda_errors
    def score(self, logits: Tensor, tokens: Sequence[int], vocabulary: int, top_count: int) -> list[ScoredToken]:
        """Works on the card, so that no logits need to reach the host."""
        on_card = self.context.upload_words(np.array(tokens, np.int32).tobytes())
        arrays = self.context.start_download(*find_logprobs(logits[:, :vocabulary], on_card, top_count))()
        rows = zip(tokens, *(array.tolist() for array in arrays), strict=True)
        return [
            ScoredToken(token, logprob, list(zip(top_tokens, top_logprobs, strict=True)))
            for token, [logprob], top_logprobs, top_tokens in rows
        ]

    def _normalize(self, x: Tensor, norm: Norm[Tensor], dtype: torch.dtype) -> Tensor:
        rows, width = x.shape
        require_shape(norm.gain, width)
        result = self.context.empty(rows, width, dtype=dtype)
        self.context.launch_on_rows(rms_norm, result, x, norm.gain, result, norm.epsilon)
        return result

    def _to_float16(self, x: Tensor) -> Tensor:
        return x if x.dtype == torch.float16 else self._map_elements("convert", x, None, torch.float16)

    def _map_elements(
        self, operation: str, x: Tensor, operand: Tensor | float | None, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        """Launches one of the operations in kernels/elementwise.py."""
        rows, width = x.shape
        result = self.context.empty(rows, width, dtype=dtype)
        if rows:
            elements = self.context.elements_per_program
            constants = {"WIDTH": width, "OPERATION": operation, "ELEMENTS": elements}
            self.context.launch(map_elements, (cdiv(rows * width, elements),), x, operand, result, rows, **constants)
        return result
