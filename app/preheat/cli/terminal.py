"""These functions write for a terminal, on which a prompt's text or a server's message must not act as a command."""

from collections.abc import Sequence

import click


def visible(text: str) -> str:
    """Spells out line breaks, escape sequences and other characters that have no shape, as `\\n` and `\\u001b`."""
    return "".join(character if character.isprintable() else _escaped(character) for character in text)


def _escaped(character: str) -> str:
    """Writes a character as TOML does, so that a line of configuration can still be pasted."""
    return ascii(character)[1:-1].replace("\\x", "\\u00")


def count_of(count: int, noun: str) -> str:
    """Writes a number with its noun, as in `1 token` and `1,520 tokens`."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Prints rows in aligned columns."""
    visible_rows = [[visible(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*visible_rows, strict=True)]
    for row in visible_rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        click.echo("  ".join(cells).rstrip())
