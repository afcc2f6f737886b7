"""Reads a kernel's WGSL, with five additions to the language:

- A line `// include a, b` stands for `include/a.wgsl` and `include/b.wgsl`.
- A constant written with its type, `const WIDTH: u32 = 64u;`, is a parameter, and its value there is only a default.
  WGSL's own `override` cannot size the arrays that a lane keeps in registers.
- A block `if NAME { ... }` with no `else` is left out when the parameter NAME is false, and `if !NAME { ... }` when
  it is true. A buffer that only such blocks use is then not bound, and costs nothing to launch.
- A loop from 0 to a number or a parameter is written out if marked `// unrolled`. Drivers leave long ones rolled up,
  and then move their arrays out of the registers.
- A line marked `// with subgroups` is left out on an adapter that has none.
"""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path

Constants = Mapping[str, int | float | bool]
"""These are the values of a shader's parameters, by name."""

_PACKAGE = Path(__file__).parents[2]
# A wheel holds the shaders inside the package. A checkout holds them beside app/.
FOLDER = _PACKAGE / "shaders" if (_PACKAGE / "shaders").is_dir() else _PACKAGE.parents[1] / "shaders"

_INCLUDE = re.compile(r"^// include (\w+(?:, \w+)*)$", re.MULTILINE)
_SUBGROUP_LINE = re.compile(r".*// with subgroups\n")
_INTEGER_PARAMETER = re.compile(r"^const (\w+): u32 = (\w+);", re.MULTILINE)
_BOOLEAN_PARAMETER = re.compile(r"^const (\w+): bool = (true|false);", re.MULTILINE)
_UNROLLED_LOOP = re.compile(
    r"^( *)for \(var (\w+) = 0u; \2 < (\w+); \2\+\+\) \{  // unrolled\n(.*?)^\1\}", re.MULTILINE | re.DOTALL
)


def shader_source(name: str, constants: Constants, *, subgroups: bool) -> str:
    """Returns `shaders/<name>.wgsl` as plain WGSL, with its parameters set to `constants`."""
    source = _read_with_includes(name)
    if not subgroups:
        source = _SUBGROUP_LINE.sub("", source)
    for parameter, value in constants.items():
        declaration = rf"^(const {parameter}: \w+ = )[^;]+"
        source, found = re.subn(declaration, rf"\g<1>{str(value).lower()}", source, flags=re.MULTILINE)
        if found != 1:
            raise KeyError(f"{name}.wgsl has no parameter {parameter}")
    for parameter, setting in _BOOLEAN_PARAMETER.findall(source):
        false_condition = f"!{parameter}" if setting == "true" else parameter
        source = re.sub(rf"^( *)if {false_condition} \{{\n(?:\1 .*\n)*\1\}}\n", "", source, flags=re.MULTILINE)
    return _unroll(source, dict(_INTEGER_PARAMETER.findall(source)))


def _unroll(source: str, parameters: Mapping[str, str]) -> str:
    """Replaces each marked loop with a copy of its body for every value of its counter."""

    def written_out(loop: re.Match[str]) -> str:
        indent, counter, bound, body = loop.groups()
        body = _unroll(body, parameters)
        count = int(parameters.get(bound, bound).removesuffix("u"))
        return "\n".join(f"{indent}{{ const {counter} = {value}u;\n{body}{indent}}}" for value in range(count))

    return _UNROLLED_LOOP.sub(written_out, source)


@cache
def _read_with_includes(name: str) -> str:
    def included(line: re.Match[str]) -> str:
        return "\n".join(_read_with_includes(f"include/{part}") for part in line[1].split(", "))

    return _INCLUDE.sub(included, (FOLDER / f"{name}.wgsl").read_text(encoding="utf-8"))
