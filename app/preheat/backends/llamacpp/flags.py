"""llama-server's command line."""

import os
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from preheat.backends.llamacpp.gguf import content_hash, trained_context
from preheat.errors import StartupError

_SLOTS, _SLOT_CONTEXT = 4, 8192
# Its own prompt cache and its checkpoints outlive erasing a slot, and so pass state between tenants.
_OURS = ("--cache-ram", "0", "--ctx-checkpoints", "0", "--no-webui", "--jinja", "--no-prefill-assistant")

# By the start of the flag.
_REFUSED = {
    "preheat sets it": "--host --port --reuse-port --api- --ssl- --slot-save-path --no-cache-prompt --no-jinja",
    "name the model as preheat's MODEL": "--model -mu -hf --hf- -dr --docker-repo --fim- --gpt-oss- --vision- --embd-",
    "it passes state between tenants": (
        "--cache-ram -cram --ctx-checkpoints -ctxcp --swa-checkpoints --cache-idle-slots "
        "--lookup-cache-dynamic -lcd --spec-default"
    ),
    "it alters or discards a slot's state": "--cache-reuse --context-shift --sleep-idle-seconds --embedding --rerank",
    "it opens files or tools to requests": "--tools --media-path --path --props --webui --ui --agent",
    "it writes prompts to a file": "--log-file --log-prompts",
}
_SLOT_FLAGS = ("-np", "--parallel")
_CONTEXT_FLAGS = ("-c", "--ctx-size")
_SAME_STATE = (*_SLOT_FLAGS, *_CONTEXT_FLAGS, "-t", "--threads", "-tb", "--threads-batch", "--threads-http")


def check_flags(extra: Sequence[str]) -> list[str]:
    """The operator's flags, with each `--flag=value` in two, as llama-server wants it."""
    flags = [part for word in extra for part in (word.split("=", 1) if word.startswith("--") else [word])]
    for word in flags:
        name = word.replace("_", "-")
        reason = next((why for why, starts in _REFUSED.items() if name.startswith(tuple(starts.split()))), None)
        if name == "-m":
            reason = "name the model as preheat's MODEL"
        elif name == "--model-draft":
            reason = None
        elif {"ngram-mod", "ngram-cache"} & set(name.split(",")):
            reason = "it passes state between tenants"
        if reason:
            raise StartupError(f"llama-server's {word} is refused: {reason}.")
    return flags


def command_line(model: Path, extra: Sequence[str], socket: Path, slot_folder: Path) -> list[str]:
    given = dict(pairwise(word.replace("_", "-") for word in extra))
    slots = next((given[flag] for flag in _SLOT_FLAGS if flag in given), None)
    flags = ["-m", str(model), *extra] + ([] if slots else ["-np", str(_SLOTS)])
    if not any(flag in given for flag in _CONTEXT_FLAGS):  # its default would share one context between the slots
        count = int(slots) if slots and slots.isdigit() else _SLOTS
        flags += ["-c", str(count * min(trained_context(model) or _SLOT_CONTEXT, _SLOT_CONTEXT))]
    return [*flags, *_OURS, "--host", str(socket), "--slot-save-path", f"{slot_folder}/"]


def state_settings(extra: Sequence[str]) -> list[str]:
    """The flags that may change KV, with each file that they name, such as an adapter, as its content's hash."""
    kept = [word for before, word in pairwise(["", *extra]) if word not in _SAME_STATE and before not in _SAME_STATE]
    parts = (part for word in kept for item in word.split(",") for part in item.rsplit(":", 1))
    return [content_hash(Path(part)).hex() if os.path.isfile(part) else part for part in parts]
