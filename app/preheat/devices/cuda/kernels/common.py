"""The pieces that several kernels share."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from preheat import kv_layout

PAGE_SIZE = tl.constexpr(kv_layout.PAGE_SIZE)
FLOAT16_MAX = tl.constexpr(65504.0)


@triton.jit
def wait_for_inputs(PDL: tl.constexpr) -> None:
    """Every kernel calls this before it touches memory.

    With programmatic dependent launch (PDL), a kernel starts while the one before it still runs, which hides the
    launch's latency. It waits here for that one's results, and lets the next kernel start in turn.
    """
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def store_rounded(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Stores float32 values. In float16, one that is too large becomes the largest number, and not an infinity."""
    if pointers.dtype.element_ty == tl.float16:
        values = tl.clamp(values, -FLOAT16_MAX, FLOAT16_MAX, propagate_nan=tl.PropagateNan.ALL)
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask)
