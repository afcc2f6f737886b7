"""Starts vLLM with preheat's module in it, at start-up and after each crash, and learns what it stores."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from preheat.backends.vllm.chunks import ChunkServer, EngineFacts
from preheat.backends.vllm.model import ModelFiles, fingerprint
from preheat.backends.vllm.server.flags import REASONING_PARSER, REGION_SIZE, TOOL_PARSER, Flags
from preheat.backends.vllm.server.parsers import Parsers, choose_parsers
from preheat.backends.vllm.server.program import check_version
from preheat.backends.vllm.server.supervisor import VllmServer
from preheat.errors import Unavailable


@dataclass(frozen=True)
class Launched:
    """This is what a running vLLM has said of itself. A restart makes a new one."""

    facts: EngineFacts
    context: int


class Launcher:
    """Holds what one model's vLLM is started with."""

    def __init__(self, files: ModelFiles, flags: Flags, region_bytes: int) -> None:
        self.files = files
        self.region_bytes = region_bytes
        self.parsers = _parsers_for(files, flags)
        self._flags = flags

    async def launch(self, server: VllmServer, chunks: ChunkServer) -> Launched:
        """The weights are hashed afresh each time, since they may have been replaced."""
        hashes = await asyncio.to_thread(self.files.start_hashing)
        transfer_config = chunks.transfer_config(server.engine_id, self.region_bytes)
        flags = [
            *self._flags.words_without(REGION_SIZE, TOOL_PARSER, REASONING_PARSER),
            *_parser_flags(self.parsers),
            f"--kv-transfer-config={transfer_config}",
        ]
        context = await server.launch(self.files.folder, flags, chunks.python_path)
        check_version((await server.client.call("/version"))["version"])
        weights = await asyncio.to_thread(fingerprint, hashes)
        try:
            facts = await chunks.greeted(weights, self._flags.state_settings())
        except TimeoutError:
            message = "It has not loaded preheat's module. A script that wraps vLLM must keep PYTHONPATH and all flags."
            raise Unavailable(message) from None
        await chunks.calibrate(server.client.prefill, context)
        return Launched(facts, context)


def _parsers_for(files: ModelFiles, flags: Flags) -> Parsers:
    """Returns the operator's parsers, and otherwise those that the model makes plain. An empty name means none."""
    tools, reasoning = choose_parsers(files.template(flags), files.model_type)
    if flags.has(TOOL_PARSER):
        tools = flags.value(TOOL_PARSER)
    # The parser can also be a key of --structured-outputs-config.
    if flags.has(REASONING_PARSER) or any("reasoning_parser" in word for word in flags.words_without()):
        reasoning = flags.value(REASONING_PARSER)
    return Parsers(tools or None, reasoning or None)


def _parser_flags(parsers: Parsers) -> Sequence[str]:
    flags = ["--enable-auto-tool-choice", TOOL_PARSER, parsers.tools] if parsers.tools else []
    return [*flags, REASONING_PARSER, parsers.reasoning] if parsers.reasoning else flags
