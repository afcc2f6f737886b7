"""The kernel for operations in which each element of the result needs one element of each input."""

import triton
import triton.language as tl

from preheat.devices.cuda.kernels.common import store_rounded, wait_for_inputs


@triton.jit(do_not_specialize=["rows"])
def map_elements(
    x: tl.tensor,  # [rows, WIDTH]
    operand: tl.tensor,  # [rows, WIDTH], [rows, 1], [WIDTH], a number or None, as OPERATION needs
    result: tl.tensor,  # [rows, WIDTH]
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    OPERATION: tl.constexpr,
    ELEMENTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Computes ELEMENTS of the result in each program. The operation "convert" only rounds to the result's type."""
    wait_for_inputs(PDL)
    index = tl.program_id(0) * ELEMENTS + tl.arange(0, ELEMENTS)
    exists = index < rows * WIDTH
    source = index
    if OPERATION == "reorder_columns":
        column = index % WIDTH
        source += tl.load(operand + column).to(tl.int32) - column
    values = tl.load(x + source, exists, 0.0).to(tl.float32)
    if OPERATION == "add":
        values += tl.load(operand + index, exists, 0.0)
    elif OPERATION == "multiply":
        values *= tl.load(operand + index, exists, 0.0)
    elif OPERATION == "multiply_by_column":
        values *= tl.load(operand + index // WIDTH, exists, 0.0)
    elif OPERATION == "scale":
        values *= operand
    elif OPERATION == "soft_cap":
        values = operand * (2 * tl.sigmoid(2 * values / operand) - 1)  # tanh(x) = 2 * sigmoid(2 * x) - 1
    store_rounded(result + index, values, exists)
