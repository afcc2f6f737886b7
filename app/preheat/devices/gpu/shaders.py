"""Reads a kernel's WGSL.

A line `// include a, b` stands for `include/a.wgsl` and `include/b.wgsl`. A constant written with its type,
`const WIDTH: u32 = 64u;`, is a parameter, and its value there is only a default. WGSL's own `override`
cannot size the arrays that a lane keeps in registers.
"""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path

Constants = Mapping[str, int | float | bool]

_PACKAGE = Path(__file__).parents[2]
# A wheel holds the shaders inside the package; a checkout, beside app/.
FOLDER = _PACKAGE / "shaders" if (_PACKAGE / "shaders").is_dir() else _PACKAGE.parents[1] / "shaders"


def shader_source(name: str, constants: Constants) -> str:
    source = _read(name)
    for key, value in constants.items():
        literal = str(value).lower()
        source, found = re.subn(rf"^(const {key}: \w+ = )[^;]+", rf"\g<1>{literal}", source, flags=re.MULTILINE)
        if found != 1:
            raise KeyError(f"{name}.wgsl has no parameter {key}")
    return source


@cache
def _read(name: str) -> str:
    def included(line: re.Match[str]) -> str:
        return "\n".join(_read(f"include/{part}") for part in line[1].split(", "))

    text = (FOLDER / f"{name}.wgsl").read_text(encoding="utf-8")
    return re.sub(r"^// include (\w+(?:, \w+)*)$", included, text, flags=re.MULTILINE)
