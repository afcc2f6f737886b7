"""Draws the runs that `benchmarks.peer --json` wrote, as an SVG on standard output.

Each pair of a device and a peer gets a panel, with a bar for each row and model. Both figures of a bar come from one
file. Where several files have the same bar, the last one's is drawn.
"""

import argparse
from collections.abc import Sequence
from html import escape
from math import ceil, floor, log2
from pathlib import Path
from typing import NamedTuple

from benchmarks.results import Run
from benchmarks.rows import ROWS

DEVICE_NAMES = {"cuda": "CUDA", "gpu": "wgpu", "cpu": "the CPU"}
# The chart has a background of its own, so it is legible also where the page's theme is not the system's.
STYLE = """<style>
svg { --paper: #fff; --ink: #1f2937; --grid: #d1d5db; --loss: #b91c1c; --slower: #fef2f2;
      --bar0: #0284c7; --bar1: #1e3a8a; --bar2: #047857 }
@media (prefers-color-scheme: dark) {
  svg { --paper: #0d1117; --ink: #e5e7eb; --grid: #374151; --loss: #fca5a5; --slower: #2a1417;
        --bar0: #7dd3fc; --bar1: #3b82f6; --bar2: #34d399 }
}
</style>"""
BAR_COLOURS = ("bar0", "bar1", "bar2")

# All lengths are in pixels. The horizontal axis is logarithmic, and the same in every panel.
WIDTH = 800
MARGIN = 16
AXIS_LEFT = 310
AXIS_RIGHT = 740
LABEL_WIDTH = 50  # the room for a ratio beyond each end of the axis
HEADING_HEIGHT = 58
FOOT_HEIGHT = 30
BAR_HEIGHT = 13
ROW_GAP = 8
LEGEND_STEP = 60


class Panel(NamedTuple):
    device: str
    peer: str
    hardware: str


Ratios = dict[tuple[str, str], float]
"""Holds preheat's speed over the peer's, by row and model."""


class Axis(NamedTuple):
    """The axis runs between these two powers of two."""

    lowest: int
    highest: int

    def x(self, ratio: float) -> float:
        return AXIS_LEFT + (log2(ratio) - self.lowest) / (self.highest - self.lowest) * (AXIS_RIGHT - AXIS_LEFT)


def text(x: float, y: float, words: str, anchor: str = "start", colour: str = "ink", *, bold: bool = False) -> str:
    style = f"fill:var(--{colour})" + (";font-weight:bold" if bold else "")
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" style="{style}">{escape(words)}</text>'


def box(left: float, top: float, width: float, height: float, colour: str) -> str:
    size = f'width="{width:.1f}" height="{height:.0f}"'
    return f'<rect x="{left:.1f}" y="{top:.0f}" {size} style="fill:var(--{colour})"/>'


def grid(axis: Axis, top: int, bottom: int) -> list[str]:
    """Returns a labelled line for each power of two, and a tint over the side on which preheat is slower."""
    parity, left = axis.x(1), AXIS_LEFT - LABEL_WIDTH
    elements = [
        box(left, top, parity - left, bottom - top, "slower"),
        text(parity - 8, top - 6, "← slower", "end", "loss"),
        text(parity + 8, top - 6, "faster →"),
    ]
    for power in range(axis.lowest, axis.highest + 1):
        x = axis.x(2**power)
        elements.append(box(x - 0.5, top, 1, bottom - top, "grid" if power else "ink"))
        elements.append(text(x, bottom + 16, f"{2**power}x" if power >= 0 else f"1/{2**-power}", "middle"))
    return elements


def bar(axis: Axis, ratio: float, y: float, colour: str) -> list[str]:
    """Returns a bar and its label. The bar runs right from parity where preheat is faster, and otherwise left."""
    left, right = sorted([axis.x(1), axis.x(ratio)])
    baseline, words = y + BAR_HEIGHT - 2, f"{ratio:.2f}x"
    label = text(right + 5, baseline, words) if ratio >= 1 else text(left - 5, baseline, words, "end", "loss")
    return [box(left, y, right - left, BAR_HEIGHT - 1, colour), label]


def draw_panel(panel: Panel, ratios: Ratios, axis: Axis, colours: dict[str, str], top: int) -> tuple[list[str], int]:
    """Returns a panel's elements, and where it ends. `colours` has each model's."""
    models = [model for model in colours if any((row, model) in ratios for row in ROWS)]
    rows = [row for row in ROWS if any((row, model) in ratios for model in models)]
    row_height = len(models) * BAR_HEIGHT + ROW_GAP
    rows_top = top + HEADING_HEIGHT
    bottom = rows_top + len(rows) * row_height

    heading = f"preheat on {DEVICE_NAMES[panel.device]}: its speed over {panel.peer}'s ({panel.hardware})"
    elements = [text(MARGIN, top + 28, heading, bold=True), *grid(axis, rows_top, bottom)]
    for index, model in enumerate(models):
        x = MARGIN + index * LEGEND_STEP
        elements += [box(x, rows_top - 16, 10, 10, colours[model]), text(x + 14, rows_top - 6, model.upper())]
    for row_index, row in enumerate(rows):
        y = rows_top + row_index * row_height
        elements.append(text(MARGIN, y + row_height / 2 + 4, ROWS[row].title))
        for index, model in enumerate(models):
            if (row, model) in ratios:
                elements += bar(axis, ratios[row, model], y + ROW_GAP / 2 + index * BAR_HEIGHT, colours[model])
    return elements, bottom + FOOT_HEIGHT


def gather_panels(runs: Sequence[Run], rows: Sequence[str]) -> dict[Panel, Ratios]:
    panels: dict[Panel, Ratios] = {}
    for run in runs:
        for comparison in run.comparisons():
            if comparison.row in rows:
                ratios = panels.setdefault(Panel(comparison.device, comparison.peer, run.hardware), {})
                ratios[comparison.row, comparison.model] = comparison.ratio
    return panels


def chart(panels: dict[Panel, Ratios]) -> str:
    """Returns the SVG, with the panels one below the other."""
    models = sorted({model for ratios in panels.values() for _, model in ratios})
    if not 1 <= len(models) <= len(BAR_COLOURS):
        raise SystemExit(f"The files compare {len(models)} models with a peer. The chart takes one to three.")
    colours = dict(zip(models, BAR_COLOURS, strict=False))
    powers = [log2(ratio) for ratios in panels.values() for ratio in ratios.values()]
    axis = Axis(floor(min(-1, *powers)), ceil(max(1, *powers)))

    elements, height = [], 0
    for panel, ratios in panels.items():
        panel_elements, height = draw_panel(panel, ratios, axis, colours, height)
        elements += panel_elements
    size = f'width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12.5">'
    background = box(0, 0, WIDTH, height, "paper")
    return "\n".join(["<!-- Generated by benchmarks/chart.py. -->", opening, STYLE, background, *elements, "</svg>"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS), help="draw only these")
    arguments = parser.parse_args()
    runs = [Run.model_validate_json(path.read_text()) for path in arguments.files]
    print(chart(gather_panels(runs, arguments.rows)))


if __name__ == "__main__":
    main()
