"""Reads a kernel's WGSL, with four additions to the language:

- A line `// include a, b` stands for `include/a.wgsl` and `include/b.wgsl`.
- A constant written with its type, `const WIDTH: u32 = 64u;`, is a parameter, and its value there is only a default.
  WGSL's own `override` cannot size the arrays that a lane keeps in registers.
- A loop from 0 to a number or a parameter is written out if marked `// unrolled`. Drivers leave long ones rolled up,
  and then move their arrays out of the registers.
- A line marked `// with subgroups` is left out on an adapter that has none.
"""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path

Constants = Mapping[str, int | float | bool]

_PACKAGE = Path(__file__).parents[2]
# A wheel holds the shaders inside the package; a checkout, beside app/.
FOLDER = _PACKAGE / "shaders" if (_PACKAGE / "shaders").is_dir() else _PACKAGE.parents[1] / "shaders"
_UNROLLED = re.compile(
    r"^( *)for \(var (\w+) = 0u; \2 < (\w+); \2\+\+\) \{  // unrolled\n(.*?)^\1\}", re.MULTILINE | re.DOTALL
)


def shader_source(name: str, constants: Constants, *, subgroups: bool) -> str:
    source = _read(name) if subgroups else re.sub(r".*// with subgroups\n", "", _read(name))
    for key, value in constants.items():
        literal = str(value).lower()
        source, found = re.subn(rf"^(const {key}: \w+ = )[^;]+", rf"\g<1>{literal}", source, flags=re.MULTILINE)
        if found != 1:
            raise KeyError(f"{name}.wgsl has no parameter {key}")
    return _unroll(source, dict(re.findall(r"^const (\w+): u32 = (\w+);", source, flags=re.MULTILINE)))


def _unroll(source: str, parameters: Mapping[str, str]) -> str:
    def written_out(loop: re.Match[str]) -> str:
        indent, counter, bound, body = loop.groups()
        body, count = _unroll(body, parameters), int(parameters.get(bound, bound).removesuffix("u"))
        return "\n".join(f"{indent}{{ const {counter} = {at}u;\n{body}{indent}}}" for at in range(count))

    return _UNROLLED.sub(written_out, source)


@cache
def _read(name: str) -> str:
    def included(line: re.Match[str]) -> str:
        return "\n".join(_read(f"include/{part}") for part in line[1].split(", "))

    text = (FOLDER / f"{name}.wgsl").read_text(encoding="utf-8")
    return re.sub(r"^// include (\w+(?:, \w+)*)$", included, text, flags=re.MULTILINE)
