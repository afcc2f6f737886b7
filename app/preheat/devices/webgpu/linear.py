"""Linear layers on the GPU: which kernel suits a number of rows, and how its work is cut up."""

from collections.abc import Iterator
from typing import NamedTuple

from preheat.devices.base import Activation, Norm
from preheat.devices.webgpu.context import WORD_BYTES, Buffer, Context
from preheat.devices.webgpu.matrices import INPUT_ALIGNMENT, GpuMatrix, Slab
from preheat.devices.webgpu.native import Launch
from preheat.devices.webgpu.shaders import Constants
from preheat.devices.webgpu.tensors import TILE_ROWS, GpuTensor, Scratch, ceil_div, row_stride

_MAX_MATVEC_ROWS = 16  # Up to this many rows, passes of matvec.wgsl beat one tile of matmul.wgsl.
_ROWS_PER_MATVEC_PASS = 8
_MAX_QUANTIZED_NORM_ROWS = 2  # With more rows, arithmetic limits a quantized matvec, and a fused norm would add to it.

TILE_OUTPUTS = 64
"""A workgroup of matmul.wgsl computes TILE_ROWS rows of this many outputs."""
_TILE_BYTES = TILE_ROWS * TILE_OUTPUTS * WORD_BYTES
_FULL_GRID = 512  # So many workgroups of matmul keep a large GPU busy.
_MAX_SPLITS = 16
# Long sums are split for a larger grid, whose last wave leaves less of the GPU idle. Merging those costs little.
_BALANCED_GRID = 2048
_LONG_SPLIT_INPUTS = 1280
_MERGE_OUTPUTS = 256  # in a workgroup of matmul_merge.wgsl


class MatvecShape(NamedTuple):
    """The size of a workgroup of matvec.wgsl, which has 16 KiB of memory for its rows * quads * lanes sums.

    A sum takes 16 bytes, or 20 with a fused norm.
    """

    quads: int
    """It computes 4 times as many outputs. More of them share each load of x, but leave fewer workgroups."""
    lanes: int
    """More lanes keep more reads in flight, but add to the final sums."""


_MANY_OUTPUTS = {"16-bit": 4096, "quantized": 5120}
# For each kind of weights and number of rows: the shape for up to _MANY_OUTPUTS outputs, and the shape for more.
_MATVEC_SHAPES = {
    ("16-bit", 1): (MatvecShape(1, 256), MatvecShape(1, 128)),
    ("16-bit", 2): (MatvecShape(1, 256), MatvecShape(1, 128)),
    ("16-bit", 4): (MatvecShape(1, 64), MatvecShape(1, 64)),
    ("16-bit", 8): (MatvecShape(1, 64), MatvecShape(1, 64)),
    ("quantized", 1): (MatvecShape(2, 256), MatvecShape(2, 128)),
    ("quantized", 2): (MatvecShape(2, 128), MatvecShape(4, 64)),
    ("quantized", 4): (MatvecShape(2, 128), MatvecShape(2, 64)),
    ("quantized", 8): (MatvecShape(2, 64), MatvecShape(2, 64)),
}


def matvec_shape(matrix: GpuMatrix, rows: int, outputs: int) -> MatvecShape:
    """Chooses the workgroup for one pass over so many outputs."""
    kind = "quantized" if matrix.is_quantized else "16-bit"
    few, many = _MATVEC_SHAPES[kind, rows]
    quads, lanes = many if outputs > _MANY_OUTPUTS[kind] else few
    # A lane takes 8 inputs at a time, so a narrow layer has no work for more. GPUs run lanes in sets of 32.
    return MatvecShape(quads, min(lanes, ceil_div(matrix.inputs, 8 * 32) * 32))


def _padded_rows(rows: int) -> int:
    """Rounds up to the rows that the kernels compute: a power of two for matvec, and whole tiles for matmul."""
    if rows <= _MAX_MATVEC_ROWS:
        return 1 << (rows - 1).bit_length()
    return rows + -rows % TILE_ROWS


class _Projection(NamedTuple):
    """One use of a linear layer. Its launches are made from this alone, so it is the key under which they are kept."""

    matrix: GpuMatrix
    rows: int
    """This is a count that `_padded_rows` gave."""
    x: Buffer
    result: Buffer
    norm: Norm[Buffer] | None
    normed: Buffer | None
    """Unless matvec fuses the norm, rms_norm first fills this buffer, from which the layer then reads its input."""
    activation: Activation | None
    residual: Buffer | None


class Projector:
    """Launches linear layers. It binds the kernels of each `_Projection` once."""

    def __init__(self, context: Context, scratch: Scratch) -> None:
        self._context = context
        self._scratch = scratch
        self._partial_sums = context.allocate(min(_BALANCED_GRID * _TILE_BYTES, context.binding_limit))
        self._split_counts = [context.integer(splits) for splits in range(_MAX_SPLITS + 1)]
        self._launches: dict[tuple[object, ...], list[Launch]] = {}

    def launch(
        self,
        x: GpuTensor,
        matrix: GpuMatrix,
        norm: Norm[Buffer] | None,
        activation: Activation | None,
        residual: GpuTensor | None,
    ) -> GpuTensor:
        rows = x.rows
        x.require_shape(rows, matrix.inputs)
        if residual:
            residual.require_shape(rows, matrix.result_width)
        result = self._scratch.tensor(rows, matrix.result_width)
        if not rows:
            return result
        normed = None
        if norm and rows > (_MAX_QUANTIZED_NORM_ROWS if matrix.is_quantized else _MAX_MATVEC_ROWS):
            normed = self._scratch.tensor(rows, x.width)
        # These are the fields of a `_Projection`. A plain tuple is faster to make, and this runs for every layer.
        key = (
            matrix,
            _padded_rows(rows),
            x.buffer,
            result.buffer,
            norm,
            normed.buffer if normed else None,
            activation,
            residual.buffer if residual else None,
        )
        launches = self._launches.get(key)
        if launches is None:
            launches = self._launches[key] = self._bind(_Projection(*key))
        self._context.enqueue(*launches)
        return result

    def _bind(self, projection: _Projection) -> list[Launch]:
        inputs = projection.matrix.inputs
        launches = []
        if norm := projection.norm:
            require_gain(norm, inputs)
            if projection.normed:
                constants = {"WIDTH": inputs, "EPSILON": norm.epsilon}
                rms_norm = self._context.kernel("rms_norm", constants, projection.x, norm.gain, projection.normed)
                launches.append(rms_norm.over(projection.rows))
                projection = projection._replace(x=projection.normed, norm=None, normed=None)
        launches += self._matvec(projection) if projection.rows <= _MAX_MATVEC_ROWS else self._matmul(projection)
        return launches

    def _matvec(self, projection: _Projection) -> Iterator[Launch]:
        matrix = projection.matrix
        norm = projection.norm
        rows_per_pass = min(projection.rows, _ROWS_PER_MATVEC_PASS)
        for slab in matrix.slabs:
            shape = matvec_shape(matrix, rows_per_pass, slab.outputs)
            constants = {
                **_epilogue_constants(projection, slab),
                **matrix.constants,
                "ROWS": rows_per_pass,
                "QUADS": shape.quads,
                "LANES": shape.lanes,
                "NORMED": norm is not None,
                "EPSILON": norm.epsilon if norm else 0.0,
            }
            buffers = (*_epilogue_buffers(projection, slab), *slab.bindings, projection.x, norm.gain if norm else None)
            kernel = self._context.kernel("matvec", constants, *buffers, checked=False)
            yield kernel.over(projection.rows // rows_per_pass, ceil_div(slab.outputs, 4 * shape.quads))

    def _matmul(self, projection: _Projection) -> Iterator[Launch]:
        """Where there are too few tiles to fill the GPU, the inputs are split among workgroups too (split-K)."""
        matrix = projection.matrix
        row_tiles = projection.rows // TILE_ROWS
        for slab in matrix.slabs:
            output_tiles = ceil_div(slab.outputs, TILE_OUTPUTS)
            splits = self._splits(row_tiles * output_tiles, matrix.inputs)
            epilogue = _epilogue_constants(projection, slab)
            outputs = _epilogue_buffers(projection, slab)
            buffers = (*outputs, *slab.bindings, projection.x, self._partial_sums)
            matmul = self._context.kernel("matmul", {**epilogue, **matrix.constants}, *buffers, checked=False)
            yield matmul.over(row_tiles, output_tiles, splits)
            if splits > 1:
                buffers = (*outputs, self._partial_sums, self._split_counts[splits])
                merge = self._context.kernel("matmul_merge", epilogue, *buffers)
                yield merge.over(ceil_div(slab.outputs, _MERGE_OUTPUTS), projection.rows)

    def _splits(self, tiles: int, inputs: int) -> int:
        """Returns how many workgroups share the inputs of each of a product's tiles."""
        to_fill_the_gpu = min(_FULL_GRID // tiles, inputs // (2 * INPUT_ALIGNMENT))
        to_balance_it = min(_BALANCED_GRID // tiles, inputs // _LONG_SPLIT_INPUTS)
        that_fit = self._partial_sums.size // (tiles * _TILE_BYTES)
        return max(min(max(to_fill_the_gpu, to_balance_it), that_fit, _MAX_SPLITS), 1)


def require_gain(norm: Norm[Buffer], size: int) -> None:
    """Raises unless the norm's gain has so many elements."""
    if norm.gain.size != size * WORD_BYTES:
        raise ValueError(f"a norm's gain has {norm.gain.size // WORD_BYTES} elements, where {size} are needed")


def _epilogue_constants(projection: _Projection, slab: Slab) -> Constants:
    """Returns the parameters of include/projection.wgsl, which turns a kernel's sums into the result."""
    return {
        "WIDTH": row_stride(projection.matrix.result_width),
        "OUTPUTS": slab.outputs,
        "FIRST_OUTPUT": slab.first_output,
        "BIASED": slab.bias is not None,
        **({projection.activation.upper(): True} if projection.activation else {}),
        "GATED": projection.matrix.gated,
        "RESIDUAL": projection.residual is not None,
    }


def _epilogue_buffers(projection: _Projection, slab: Slab) -> tuple[Buffer | None, ...]:
    """Returns the bindings of include/projection.wgsl."""
    return projection.result, slab.bias, projection.residual
