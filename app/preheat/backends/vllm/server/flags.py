"""Checks the operator's options for vLLM, from `--vllm-args` and from the config file that those may name.

Some options are refused, since they would pass state between tenants or take control from preheat. Of the others, those
that may change the KV enter the model's identity.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from preheat.backends.vllm.server.options import Option, read_options
from preheat.errors import StartupError

# preheat reads these options.
LOAD_FORMAT = "--load-format"
MEDIA_DOMAINS = "--allowed-media-domains"
REASONING_PARSER = "--reasoning-parser"
REGION_SIZE = "--kv-offloading-size"
TOKENIZER = "--tokenizer"
TOOL_PARSER = "--tool-call-parser"
CHAT_TEMPLATE = "--chat-template"

# The tables below hold names of options, separated by spaces. vLLM takes any start of a name for the whole.
_REFUSED_BY_REASON = {
    "preheat sets it": (
        "--host --port --uds --api-key --root-path --ssl-keyfile --ssl-certfile --ssl-ca-certs --served-model-name "
        "--disable-prompt-tokens-details --sse-keep-alive-interval"
    ),
    "name the model as vllm:MODEL, or vllm:owner/name@REVISION": ("--model --revision --hf-config-path --download-dir"),
    "preheat moves the KV itself, and another connector would keep it where no purge reaches": (
        "--kv-transfer-config --kv-offloading-backend --ec-transfer-config --ec-manager-config"
    ),
    "preheat's tiers depend on vLLM's prefix cache": "--disable-prefix-caching",
    "it changes the weights while the cache holds their state": "--weight-transfer-config",
    "requests cannot name an adapter, so merge it into the weights": "--enable-lora --lora-modules",
    "it lets a request run its own template, or send tensors that other tenants' requests are batched with": (
        "--trust-request-chat-template --trust-request-mm-kwargs --enable-prompt-embeds --enable-mm-embeds"
    ),
    "it opens files, tools or the network to requests": "--allowed-local-media-path --tool-server --middleware",
    "it writes prompts to a log or a socket": (
        "--enable-log-requests --enable-log-outputs --kv-events-config --ec-events-config"
    ),
    "preheat needs vLLM's HTTP server and its tokenizer": (
        "--headless --grpc --grpc-port --omni --tokens-only --skip-tokenizer-init --help"
    ),
    "preheat runs one engine on one machine for each model, so run more replicas of preheat instead": (
        "--nnodes --node-rank --data-parallel-size --data-parallel-size-local --data-parallel-rank "
        "--data-parallel-start-rank --data-parallel-address --data-parallel-backend --data-parallel-hybrid-lb "
        "--data-parallel-external-lb --data-parallel-multi-port-external-lb --enable-elastic-ep"
    ),
    "a config file cannot name another, and the flag cannot be abbreviated": "--config",
}
_ALLOWED_AT_ONE = ("--nnodes", "--data-parallel-size")
_SHARED_DRAFTS = "suffix decoding drafts from every tenant's replies"
_REFUSED_VALUES = {
    "--speculative-config": (r"\bmethod\W+suffix\b", _SHARED_DRAFTS),
    "--spec-method": (r"\bsuffix\b", _SHARED_DRAFTS),
    "--distributed-executor-backend": (r"\b(ray|external_launcher)\b", "preheat could not end its processes"),
    "--prefix-caching-hash-algo": (r"xxhash", "a tenant could forge a collision with another's blocks"),
    "--runner": (r"\b(pooling|draft)\b", "such a model keeps no KV, so serve it by its URL"),
}
# These are known to leave the stored bytes alone, or vLLM itself says what they have changed. Any other option is taken
# to change them.
_KV_NEUTRAL = (
    f"{MEDIA_DOMAINS} {REASONING_PARSER} {REGION_SIZE} {TOKENIZER} {TOOL_PARSER} {CHAT_TEMPLATE} "
    "--gpu-memory-utilization --kv-cache-memory-bytes --num-gpu-blocks-override --max-num-seqs "
    "--max-num-batched-tokens --max-logprobs --enforce-eager --compilation-config --optimization-level "
    "--max-cudagraph-capture-size --async-scheduling --stream-interval --device-ids --api-server-count "
    "--enable-prefix-caching --enable-chunked-prefill --enable-prompt-tokens-details --enable-auto-tool-choice "
    "--chat-template-content-format --default-chat-template-kwargs --structured-outputs-config --generation-config "
    "--override-generation-config --disable-log-stats --log-level --uvicorn-log-level --otlp-traces-endpoint --hf-token"
)
# vLLM takes --no-disable-X for --enable-X, and --no-enable-X for --disable-X.
_REFUSAL_REASONS = {
    spelling: reason
    for reason, names in _REFUSED_BY_REASON.items()
    for name in names.split()
    for spelling in (name, name.replace("--enable-", "--no-disable-"), name.replace("--disable-", "--no-enable-"))
}
_KNOWN_NAMES = (*_KV_NEUTRAL.split(), LOAD_FORMAT, *_REFUSED_VALUES, *_REFUSAL_REASONS)


@dataclass(frozen=True)
class Flags:
    """The operator's options for one vLLM, in the order in which they apply."""

    options: tuple[Option, ...]

    @classmethod
    def checked(cls, arguments: Sequence[str]) -> Self:
        """Reads the operator's arguments. Raises `StartupError` for an option that is refused."""
        options = []
        for option in read_options(arguments):
            names = _names_for(option.name)
            for name in names:
                if reason := _refusal_reason(option._replace(name=name)):
                    spelled_out = "" if name == option.name else f" (short for {name})"
                    raise StartupError(f"vLLM's {option.name}{spelled_out} is refused: {reason}.")
            options.append(option._replace(name=names[0]) if len(names) == 1 else option)
        return cls(tuple(options))

    def has(self, name: str) -> bool:
        return any(option.name == name for option in self.options)

    def value(self, name: str) -> str | None:
        """Returns the last value that the option was given, which is the one that vLLM uses."""
        values = [value for option in self.options if option.name == name for value in option.values]
        return values[-1] if values else None

    def words_without(self, *names: str) -> list[str]:
        """Returns the command line without these options and their values."""
        return [word for option in self.options if option.name not in names for word in option.words]

    def state_settings(self) -> str:
        """Spells out the options that may change KV, for the model's identity. The operator's order does not matter."""
        relevant = [option for option in self.options if option.name not in _KV_NEUTRAL.split()]
        return json.dumps([option.words for option in sorted(relevant, key=lambda option: option.name)])


def _names_for(given: str) -> list[str]:
    """Returns the known options that a name may stand for."""
    return [given] if given in _KNOWN_NAMES else [name for name in _KNOWN_NAMES if name.startswith(given)]


def _refusal_reason(option: Option) -> str | None:
    """Returns why the option is refused, or None if it is allowed."""
    if option.name in _REFUSED_VALUES:
        pattern, reason = _REFUSED_VALUES[option.name]
        return reason if re.search(pattern, " ".join(option.words)) else None
    if option.name in _ALLOWED_AT_ONE and option.values == ("1",):
        return None
    return _REFUSAL_REASONS.get(option.name)
