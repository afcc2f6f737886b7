"""Tests that the built wheel has the data files that preheat needs at run time."""

import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_wheel_holds_the_shaders_and_finds_them(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    site = tmp_path / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)

    # Python puts the working directory first on its path, so this script imports the wheel's copy of preheat.
    list_shaders = "from preheat.devices.webgpu.shaders import FOLDER; print(*FOLDER.rglob('*.wgsl'), sep='\\n')"
    found = subprocess.check_output([sys.executable, "-c", list_shaders], cwd=site, text=True).splitlines()
    expected = [site / "preheat" / path.relative_to(ROOT) for path in (ROOT / "shaders").rglob("*.wgsl")]
    assert sorted(map(Path, found)) == sorted(expected) != []
