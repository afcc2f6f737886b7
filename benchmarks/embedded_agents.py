"""Times coding agents on the embedded engine, within a card's memory, and on bare llama-server with a GGUF.

The conversations are the three of `benchmarks.agents`. One server runs at a time. `benchmarks.random_checkpoint` and
`benchmarks.random_qwen35` write the models.
"""

import argparse
import shlex
import signal
import sys
import tempfile
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks import agents
from benchmarks.agents import AnyServer, Conversation, StartServer
from benchmarks.devices import DEVICES, KV_ELEMENT_BYTES
from benchmarks.gpu_memory import PeakGpuMemory, used_bytes
from benchmarks.peer import exit_on_signal, hardware_name
from benchmarks.results import PREHEAT, Run, ServerResult
from benchmarks.rows import AGENT_ROWS
from preheat.backends.embedded.models import describe_model
from preheat.backends.embedded.weights.files import weight_files
from preheat.kv_layout import pages_for
from preheat.utils.hub import read_json
from preheat.utils.units import format_size, parse_size
from tests.support.llama import PlainLlama
from tests.support.server import Server

_PEER = "llama-server"
# Each set of the peer's flags has the rows that it may win.
_PEER_FLAGS = {
    "": AGENT_ROWS.keys(),
    # Larger batches speed a long prompt up, but a follow-up turn is then computed from a checkpoint further back.
    "-ub 2048": {"cold", "restart"},
    # Each conversation computes the system prompt again in a slot of its own, and then never has to leave it.
    "-np 3 -sps 0 --cache-ram 0": {"follow-up"},
}


class Comparison:
    """Measures one server after another, and saves the run whenever it has a new figure."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._idle_gpu_bytes = used_bytes()
        self.run = Run(hardware=hardware_name(arguments.device), length=arguments.system, rounds=arguments.rounds)

    def measure_preheat(self, device: str) -> None:
        arguments = self._arguments
        device_cache = arguments.gpu_memory - _checkpoint_bytes(arguments.model) - arguments.reserve
        if device_cache <= 0:
            sys.exit("The weights and --reserve leave nothing of --gpu-memory for the device cache.")
        flags = ["--device", device, "--device-cache", str(device_cache), "--ram-cache", agents.RAM_CACHE]
        with tempfile.TemporaryDirectory() as folder:
            start = partial(agents.start_preheat, arguments.model, folder, flags)
            result = self._measure(PREHEAT, device, flags, start, arguments.rows)
        if (result.peak_gpu_bytes or 0) > arguments.gpu_memory:
            result.failures["memory"] = f"it took more than {format_size(arguments.gpu_memory)}; raise --reserve"
            print(f"{PREHEAT} {device} FAILED: {result.failures['memory']}")
            self._save()

    def measure_peer(self, own_flags: str, rows: Collection[str]) -> None:
        arguments = self._arguments
        longest = arguments.system + (arguments.rounds + 2) * arguments.turn + arguments.reply
        words = shlex.split(own_flags)
        slots = int(words[words.index("-np") + 1]) if "-np" in words else agents.SLOTS
        flags = [*agents.slot_flags(longest, slots), *agents.PEER_RAM_FLAGS, *words]
        if set(arguments.device) != {"cpu"}:
            flags = ["-ngl", "99", "-fa", "on", *flags]
        start = partial(PlainLlama, arguments.llama_server, arguments.gguf, *flags)
        self._measure(_PEER, own_flags or "(defaults)", flags, start, rows)

    def _measure(
        self, program: str, variant: str, flags: list[str], start: StartServer, rows: Collection[str]
    ) -> ServerResult:
        command = shlex.join(flags)
        result = ServerResult(model=self._arguments.model.name, program=program, variant=variant, command=command)
        self.run.servers.append(result)
        print(f"{program} {command}")
        with PeakGpuMemory(self._idle_gpu_bytes) as memory:
            try:
                for row, figure in self._figures(start, rows, result):
                    if row in rows:
                        result.figures[row] = figure
                        result.peak_gpu_bytes = memory.peak_bytes
                        self._announce(result, row)
            except Exception as error:
                result.failures |= {row: repr(error) for row in rows if row not in result.figures}
                print(f"{program} {variant} FAILED: {type(error).__name__}: {error}")
        result.peak_gpu_bytes = memory.peak_bytes
        print(f"  peak GPU memory: {_size_cell(result.peak_gpu_bytes)}")
        self._save()
        return result

    def _figures(self, start: StartServer, rows: Collection[str], result: ServerResult) -> Iterator[tuple[str, float]]:
        """Yields each row's figure as soon as it is known. The cold prompt is always sent, as the others follow it."""
        arguments = self._arguments
        conversations = agents.new_conversations(3, arguments.system)
        first, second, _ = conversations
        with agents.warmed_up(start) as server:
            held_before = _device_bytes(server)
            cold = first.turn(server, arguments.turn)
            agents.show("cold", [cold], server)
            if isinstance(server, Server):
                result.held_bytes = _device_bytes(server) - held_before
                self._show_held(result, cold.prompt_tokens)
            yield "cold", cold.prompt_tokens / cold.first_token
            if "follow-up" in rows:
                turns = (conversations * arguments.rounds)[1:]
                warm = [conversation.turn(server, arguments.turn) for conversation in turns]
                agents.show("warm", warm, server)
                yield "follow-up", 1000 * median(timing.first_token for timing in warm)
            if "stream" in rows:
                yield "stream", self._stream(second, server)
        if "restart" in rows:
            with agents.warmed_up(start) as server:
                restarted = first.turn(server, arguments.turn)
                agents.show("after a restart", [restarted], server)
                yield "restart", 1000 * restarted.first_token

    def _stream(self, conversation: Conversation, server: AnyServer) -> float:
        """Returns the tokens a second of one long reply, after the conversation's whole context."""
        timing = conversation.turn(server, self._arguments.turn, self._arguments.reply)
        if timing.completion_tokens < self._arguments.reply:
            raise ValueError(f"the reply ended after {timing.completion_tokens} tokens")
        return timing.decode_rate

    def _show_held(self, result: ServerResult, tokens: int) -> None:
        """Prints the device bytes that the cold prompt holds, beside the least that could hold it."""
        spec = describe_model(read_json(self._arguments.model / "config.json")).cache_spec
        element_bytes = KV_ELEMENT_BYTES[result.variant]
        parts = {"its KV in the layers that keep it all": pages_for(tokens) * spec.page_bytes(element_bytes)}
        if spec.windows:
            parts["one window"] = pages_for(spec.windows.window) * spec.windows.page_bytes(element_bytes)
        if spec.state_layers:
            parts["one state"] = spec.state_bytes
        least = " and ".join(f"{name} ({format_size(size)})" for name, size in parts.items())
        held = f"{format_size(result.held_bytes)}, which is {result.held_bytes / sum(parts.values()):.2f} times"
        print(f"  on the device, the prompt of {tokens:,} tokens holds {held} {least}")

    def _announce(self, result: ServerResult, row: str) -> None:
        ratios = [
            f", {found.ratio:.2f}x {found.peer}'s speed"
            for found in self.run.comparisons()
            if (found.device, found.row) == (result.variant, row)
        ]
        print(f"  {AGENT_ROWS[row].title}: {result.figures[row]:,.1f} {AGENT_ROWS[row].unit}{''.join(ratios)}")
        self._save()

    def _save(self) -> None:
        if self._arguments.json:
            self.run.save(self._arguments.json)


def _device_bytes(server: AnyServer) -> int:
    return int(server.stats()["tiers"]["device"]["bytes"]) if isinstance(server, Server) else 0


def _checkpoint_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in weight_files(folder))


def _size_cell(size: int | None) -> str:
    return "not measured" if size is None else format_size(size)


def table(run: Run) -> str:
    """Returns a Markdown table with a column for each server. preheat's cells have its speed over the peer's best."""
    ratios = {(found.device, found.row): f" ({found.ratio:.2f}x)" for found in run.comparisons()}
    lines = [[run.hardware, *(f"{server.program} {server.variant}" for server in run.servers)]]
    lines.append(["---", *["--:"] * len(run.servers)])
    for row, (title, unit) in AGENT_ROWS.items():
        cells = [
            f"{server.figures[row]:,.1f}{ratios.get((server.variant, row), '')}" if row in server.figures else ""
            for server in run.servers
        ]
        lines.append([f"{title}, {unit}", *cells])
    lines.append(["peak GPU memory", *(_size_cell(server.peak_gpu_bytes) for server in run.servers)])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder with a checkpoint")
    parser.add_argument("--device", nargs="*", choices=DEVICES, default=[], help="preheat runs on each")
    parser.add_argument("--gguf", type=Path, help="also measure llama-server, on this model of the same shape")
    parser.add_argument("--llama-server", metavar="PATH", default="llama-server")
    parser.add_argument("--llama-flags", nargs="+", default=[], help="sets of flags for every row; the best counts")
    parser.add_argument("--rows", nargs="+", choices=AGENT_ROWS, default=list(AGENT_ROWS))
    parser.add_argument("--gpu-memory", type=parse_size, default="24GiB", help="preheat must stay within this")
    parser.add_argument("--reserve", type=parse_size, default="2.5GiB", help="of that, for the driver and activations")
    agents.add_conversation_arguments(parser)
    parser.add_argument("--reply", type=int, default=128, help="tokens in the one stream")
    parser.add_argument("--json", type=Path, help="a file for the figures, which is written after every row")
    arguments = parser.parse_args()
    if not arguments.device and not arguments.gguf:
        parser.error("there is nothing to measure without --device or --gguf")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGTERM, exit_on_signal)
    comparison = Comparison(arguments)
    print(f"The checkpoint's weights take {format_size(_checkpoint_bytes(arguments.model))}.")
    try:
        if arguments.gguf:
            print(f"The GGUF takes {format_size(arguments.gguf.stat().st_size)}.")
            for flags, rows in (dict.fromkeys(arguments.llama_flags, AGENT_ROWS) or _PEER_FLAGS).items():
                if chosen_rows := set(rows) & set(arguments.rows):
                    comparison.measure_peer(flags, chosen_rows)
        for device in arguments.device:
            comparison.measure_preheat(device)
    finally:
        print(table(comparison.run))
    if any(server.failures for server in comparison.run.servers):
        sys.exit("Some figures are missing or do not count: see FAILED above.")


if __name__ == "__main__":
    main()
