"""Every CUDA kernel compiles for the cards that it was not tuned on, and for Hopper, within their shared memory."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import clean_environment

ROOT = Path(__file__).parents[2]
SOURCES = "".join(path.read_text() for path in (ROOT / "app/preheat/devices/cuda/kernels").glob("*.py"))
# A kernel is a function that takes the flag which every launch passes, and does not merely act on it.
KERNELS = set(re.findall(r"^def (\w+)\(\n(?: .*\n)*    PDL: ", SOURCES, re.MULTILINE))


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [80, 86, 89, 90])
def test_every_kernel_compiles_and_fits(triton, architecture):
    command = [sys.executable, "-m", "tests.support.cross_compile", str(architecture)]
    output = subprocess.check_output(command, cwd=ROOT, env=clean_environment(TRITON_INTERPRET="0"), text=True)
    compiled = [json.loads(line) for line in output.splitlines()]
    expected = KERNELS if architecture == 90 else KERNELS - {"matmul_with_tma"}
    assert {binary["kernel"] for binary in compiled} == expected
    assert [binary for binary in compiled if binary["spare_shared_memory"] < 0] == []
    # Quantized weights are much slower if they do not go from registers straight to the tensor cores.
    assert [binary for binary in compiled if binary["constants"].get("FORMAT") and binary["stages_operand"]] == []
