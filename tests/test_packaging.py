import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_wheel_holds_the_shaders_and_finds_them(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    listing = "from preheat.devices.webgpu.shaders import FOLDER; print(*FOLDER.rglob('*.wgsl'), sep='\\n')"
    found = subprocess.check_output([sys.executable, "-c", listing], cwd=tmp_path / "site", text=True).splitlines()
    expected = [tmp_path / "site/preheat" / path.relative_to(ROOT) for path in (ROOT / "shaders").rglob("*.wgsl")]
    assert sorted(map(Path, found)) == sorted(expected) != []
