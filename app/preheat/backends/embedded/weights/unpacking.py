"""What the readers of all quantized formats share: turning a maker's codes and scales into `QuantizedWeights`."""

from dataclasses import dataclass
from math import gcd
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from preheat.backends.embedded.weights.files import FLOAT_DTYPES, StoredTensor, TensorFiles
from preheat.backends.embedded.weights.quantization_config import Quantization
from preheat.backends.embedded.weights.row_blocks import for_row_blocks
from preheat.devices.base import Bytes, MatrixWeights
from preheat.devices.quantized import GROUP_ALIGNMENT, SYMMETRIC_ZERO, CodeFormat, QuantizedWeights
from preheat.errors import StartupError

BLOCK_ROWS = 256
"""A thread unpacks so many outputs at a time."""

_E8M0_BIAS = 127


class StoredMatrix(NamedTuple):
    """The weights of one of a checkpoint's linear layers."""

    weights: MatrixWeights
    input_order: NDArray[np.intp] | None = None
    """If set, column i of the weights is for the input `input_order[i]`, as after GPTQ with activation ordering."""


@dataclass(frozen=True)
class QuantizedLayer:
    """One quantized matrix in a checkpoint, or one for each expert, with the shape that config.json implies."""

    files: TensorFiles
    quantization: Quantization
    name: str
    """Its tensors' names start with this."""
    shape: tuple[int, ...]
    """This is [outputs, inputs], or [experts, outputs, inputs]."""

    def __post_init__(self) -> None:
        if self.inputs % GROUP_ALIGNMENT:
            raise StartupError(
                f"{self.name} is quantized and has {self.inputs} inputs, which is not implemented: they must be a "
                f"multiple of {GROUP_ALIGNMENT}. Name a GGUF of the model, or its 16-bit checkpoint."
            )

    @property
    def outputs(self) -> int:
        return self.shape[-2]

    @property
    def inputs(self) -> int:
        return self.shape[-1]

    def find_codes(self, name: str, shapes: dict[CodeFormat, tuple[int, ...]]) -> tuple[CodeFormat, StoredTensor]:
        """Returns a tensor of codes that are packed into 32-bit words, and the format that its shape shows."""
        tensor = self.files.find(name, ["I32"])
        for code_format, shape in shapes.items():
            if tensor.shape == shape:
                return code_format, tensor
        expected = " or ".join(f"{list(shape)} for {code_format}" for code_format, shape in shapes.items())
        raise StartupError(f"{name} has shape {list(tensor.shape)}, but config.json implies {expected}.")

    def read_scales(self, name: str) -> NDArray[Any]:
        tensor = self.files.find(name, [*FLOAT_DTYPES, "F8_E8M0"])
        scales = tensor.read()
        if tensor.dtype == "F8_E8M0":
            with np.errstate(over="ignore"):  # The exponent 255 stands for NaN, and is refused below.
                scales = np.asarray(np.ldexp(np.float32(1), scales.astype(np.int32) - _E8M0_BIAS))
        if not np.isfinite(scales).all():
            raise StartupError(f"{name} has scales that are not finite. Download or copy {tensor.path} again.")
        return scales

    def read_scales_by_group(self, name: str) -> NDArray[Any]:
        """Returns scales that have the shape [groups, outputs], as those of AWQ and GPTQ do."""
        scales = self.read_scales(name)
        if scales.shape[1:] != (self.outputs,):
            raise StartupError(
                f"{name} has shape {list(scales.shape)}, but config.json implies {self.outputs} columns."
            )
        return scales

    def assemble(
        self, code_format: CodeFormat, codes: Bytes, scales: NDArray[Any], zeros: Bytes | None, group_index_name: str
    ) -> StoredMatrix:
        """Returns the matrix in the devices' form, in which every output has a scale for each of its equal groups.

        `codes` are in that form already. `scales` and `zeros` have the shape [experts, output blocks, input blocks],
        with one expert for a plain layer. The tensor `group_index_name`, if there is one, gives each input's group.
        """
        block_outputs, block_inputs = self._block_shape(*scales.shape[1:])
        # If the last block is ragged, groups that divide it too take the blocks' place.
        group_size = gcd(block_inputs, self.inputs)

        def spread(blocks: NDArray[Any]) -> NDArray[Any]:
            groups = np.repeat(blocks, block_inputs // group_size, axis=2)[:, :, : self.inputs // group_size]
            rows = np.repeat(groups, block_outputs, axis=1)[:, : self.outputs]
            return np.ascontiguousarray(rows).reshape(len(codes), -1)

        if zeros is not None and (zeros == SYMMETRIC_ZERO[code_format]).all():
            zeros = None
        order = self._input_order(group_index_name, block_inputs)
        if order is not None:
            _reorder_inputs(code_format, codes, order)
        weights = QuantizedWeights(code_format, codes, spread(scales), None if zeros is None else spread(zeros))
        return StoredMatrix(weights, order)

    def _block_shape(self, output_blocks: int, input_blocks: int) -> tuple[int, int]:
        """Returns the outputs and inputs that one scale covers, given how many scales there are each way."""
        # Where two blocks would need as many scales, one that leaves no ragged end is the likelier.
        declared = sorted(self.quantization.blocks, key=lambda block: (self.inputs % block[1], block))
        for outputs, inputs in [*declared, (1, self.inputs), (self.outputs, self.inputs)]:
            if (-(-self.outputs // outputs), -(-self.inputs // inputs)) == (output_blocks, input_blocks):
                return outputs, inputs
        raise StartupError(
            f"{self.name} has {output_blocks} by {input_blocks} scales for {self.outputs} by {self.inputs} weights, "
            "which fits no group or block size in config.json."
        )

    def _input_order(self, group_index_name: str, group_size: int) -> NDArray[np.intp] | None:
        """Returns the order in which the inputs of each group lie together, or None if they do already."""
        if group_index_name not in self.files:
            return None
        groups = self.files.find(group_index_name, ["I32", "I64"], (self.inputs,)).read()
        groups_in_order = np.arange(self.inputs) // group_size
        # compressed-tensors fills the tensor with -1 until it has ordered the inputs.
        if np.array_equal(groups, groups_in_order) or (groups == -1).all():
            return None
        order = np.argsort(groups, kind="stable")
        if not np.array_equal(groups[order], groups_in_order):
            raise StartupError(f"{group_index_name} does not put {group_size} inputs in each group.")
        return order


def split_nibbles(packed: Bytes) -> Bytes:
    """Gives each 4-bit code a byte of its own, along the last axis. A byte's low bits come first."""
    pairs = packed.astype("<u2", order="C")
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(np.uint8)


def join_nibbles(codes: Bytes) -> Bytes:
    """Undoes `split_nibbles`."""
    pairs = np.ascontiguousarray(codes).view("<u2")
    packed: Bytes = (pairs | pairs >> 4).astype(np.uint8)
    return packed


def split_words(code_format: CodeFormat, words: NDArray[np.int32]) -> Bytes:
    """Gives each code in these 32-bit words a byte of its own, along the last axis. A word's low bits come first."""
    packed = np.ascontiguousarray(words).view(np.uint8)
    return split_nibbles(packed) if code_format == "int4" else packed


def _reorder_inputs(code_format: CodeFormat, codes: Bytes, order: NDArray[np.intp]) -> None:
    def reorder(rows: slice) -> None:
        if code_format == "int4":
            codes[rows] = join_nibbles(split_nibbles(codes[rows]).take(order, axis=1))
        else:
            codes[rows] = codes[rows].take(order, axis=1)

    for_row_blocks(len(codes), BLOCK_ROWS, reorder)
