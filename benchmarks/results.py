"""Holds the figures of one comparison with the peers, in the form of its JSON file, and compares its servers."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from benchmarks.rows import is_time

PREHEAT = "preheat"


class ServerResult(BaseModel):
    """What one server, with one model and one set of flags, achieved."""

    model: str
    program: str
    variant: str
    """This is preheat's device, or the name of a peer's set of flags."""
    command: str = ""
    figures: dict[str, float] = {}
    cached_shares: dict[str, float] = {}
    """For each row, this is the share of all its prompt tokens that the server reported as cached."""
    failures: dict[str, str] = {}
    """Says why a row has no figure. The key is "start" if the server never came up."""
    peak_gpu_bytes: int | None = None
    held_bytes: int | None = None
    """One cold prompt holds so much of preheat's device cache."""


class Comparison(NamedTuple):
    """This sets preheat's figure for a row beside a peer's best, for the same model and from the same run."""

    model: str
    device: str
    peer: str
    row: str
    figure: float
    peer_figure: float

    @property
    def ratio(self) -> float:
        """Returns preheat's speed over the peer's, which is over 1 where preheat is faster."""
        return self.peer_figure / self.figure if is_time(self.row) else self.figure / self.peer_figure


class Run(BaseModel):
    hardware: str
    length: int
    rounds: int
    servers: list[ServerResult] = []

    def save(self, path: Path) -> None:
        """Replaces the file in one step, so that a run which is cut off leaves whole JSON."""
        unfinished = path.with_name(f"{path.name}.part")
        unfinished.write_text(self.model_dump_json(indent=1))
        unfinished.replace(path)

    def comparisons(self) -> Iterator[Comparison]:
        """Compares each of preheat's devices with each peer, in every row for which both have a figure."""
        peers = dict.fromkeys(server.program for server in self.servers if server.program != PREHEAT)
        for ours in (server for server in self.servers if server.program == PREHEAT):
            for peer in peers:
                for row, figure in ours.figures.items():
                    if (best := self._best(peer, ours.model, row)) is not None:
                        yield Comparison(ours.model, ours.variant, peer, row, figure, best)

    def _best(self, program: str, model: str, row: str) -> float | None:
        servers = [server for server in self.servers if (server.program, server.model) == (program, model)]
        figures = [server.figures[row] for server in servers if row in server.figures]
        return min(figures, default=None) if is_time(row) else max(figures, default=None)
