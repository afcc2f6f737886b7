"""Checks the operator's options for llama-server, from `--llama-args` and from llama.cpp's own config files.

Some options are refused, since they would pass state between tenants or take control from preheat. Of the others, those
that may change the KV enter the model's identity.
"""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple, Self

from preheat.backends.llamacpp.model.gguf import content_hash
from preheat.errors import StartupError

logger = logging.getLogger(__name__)

# These are the spellings of the options that preheat reads.
SLOTS = ("-np", "--parallel")
CONTEXT = ("-c", "--ctx-size")
UNIFIED = ("-kvu", "--kv-unified")
CHECKPOINTS = ("-ctxcp", "--ctx-checkpoints", "--swa-checkpoints")
MICRO_BATCH = ("-ub", "--ubatch-size")
PROJECTOR = ("-mm", "--mmproj")
DEVICE = ("-dev", "--device")
GPU_LAYERS = ("-ngl", "--gpu-layers", "--n-gpu-layers")
EMBEDDINGS = ("--embedding", "--embeddings")
RERANK = ("--rerank", "--reranking")
ADAPTERS_OFF = ("--lora-init-without-apply",)

# The tables below hold names of options, separated by spaces, in which * stands for any text.
_REFUSED_BY_REASON = {
    "preheat sets it": "--host --port --reuse-port --api-* --ssl-* --slot-save-path --no-cache-prompt --no-jinja",
    "name the model as preheat's MODEL": (
        "-m --model --model-url --models-* -mu -hf -hfr -hff -hft -hfv* -hffv --hf-repo --hf-repo-v --hf-file* "
        "--hf-token -dr --docker-repo --fim-* --gpt-oss-* --vision-* --embd-*-default"
    ),
    "preheat cannot tell what it downloads, so name a local file": (
        "--spec-draft-hf -hfd -hfrd --hf-repo-draft -mmu --mmproj-url"
    ),
    "it passes state between tenants": (
        "--cache-ram -cram --cache-idle-slots --lookup-cache-dynamic -lcd --spec-default"
    ),
    "it alters or discards a slot's state": "--cache-reuse --context-shift --sleep-idle-seconds",
    "it opens files, tools or the network to requests": (
        "--tools* --media-path --media-allow-* --path --props --webui* --ui* -ag --agent --mcp-* --connect* "
        "--allow-unauthenticated-*"
    ),
    "it writes prompts to a file": "--log-file --log-prompts*",
}
# These kinds of speculative decoding draft from what all slots have seen, so they are refused as any option's value.
_SHARED_DRAFT_KINDS = {"ngram-mod", "ngram-cache"}
# A config file may set these, since preheat's command line overrides them.
_OVERRIDDEN = "--host --port --slot-save-path --cache-ram -cram -m --model --webui --ui --no-jinja"
# These are known to leave the stored bytes alone. Any other option is taken to change them.
_KV_NEUTRAL = (
    "-np --parallel -c --ctx-size -kvu --kv-unified* -no-kvu --no-kv-unified -ctxcp --ctx-checkpoints "
    "--swa-checkpoints -cpent -cms --checkpoint-* -t -tb --threads* -C -Cr -Cb -Crb --cpu-mask* --cpu-range* "
    "--cpu-strict* --prio* --poll* -b --batch-size -ub --ubatch-size -ngl --gpu-layers --n-gpu-layers -dev --device "
    "-sm --split-mode -ts --tensor-split -mg --main-gpu -ot --override-tensor -cmoe --cpu-moe -ncmoe --n-cpu-* "
    "-fit* --fit* -fa --flash-attn --mlock --mmap --no-mmap -lm --load-mode --numa -nkvo --no-kv-offload --swa-full "
    "--warmup --no-warmup -cb --cont-batching -a --alias --metrics -to --timeout -v --verbose -lv --verbosity --log-* "
    "--offline --jinja --chat-template* -rea --reasoning* -n --predict --n-predict -s --seed --samplers --temp* "
    "--top-* --min-p --typical* --repeat-* --presence-penalty --frequency-penalty --dry-* --xtc-* --mirostat* "
    "-mm --mmproj* --no-mmproj* --image-* -md --model-draft --spec-* --draft* -ngld"
)
# These are no part of the identity either, since the adapters that apply narrow each request's namespace.
_ADAPTER_OPTIONS = "--lora --lora-scaled --lora-init-without-apply"
_CONFIG_LINE = re.compile(r"\s*(?:\[(?P<section>[^]]*)\]|(?P<key>[\w.-]+)\s*=\s*(?P<value>[^;#]*))")
_FALSE_VALUES = ("false", "off", "0", "disabled")
_OPTION_NAME = re.compile(r"--?[a-zA-Z]")  # a negative number is a value


class Option(NamedTuple):
    """One option, and the words that follow it. Its name is spelled with dashes, never underscores."""

    name: str
    values: tuple[str, ...]


@dataclass(frozen=True)
class Flags:
    """The operator's options for one llama-server. A method that takes `names` takes one option's spellings."""

    words: tuple[str, ...]
    """The words that go on llama-server's command line."""
    options: tuple[Option, ...]
    """All the options that will apply, in order: those of the config files, and then those of the command line."""

    @classmethod
    def checked(cls, arguments: Sequence[str]) -> Self:
        """Reads the operator's arguments and the config files. Raises `StartupError` for an option that is refused."""
        words: list[str] = []
        for argument in arguments:
            # llama-server wants `--flag=value` as two words.
            words += argument.split("=", 1) if argument.startswith("--") else [argument]
        given = _parse_options(words)
        for option in given:
            if reason := _refusal_reason(option):
                as_typed = next(word for word in words if word.replace("_", "-") == option.name)
                raise StartupError(f"llama-server's {as_typed} is refused: {reason}.")
        configured = [option for path in _config_files() for option in _read_config(path)]
        return cls(tuple(words), (*configured, *given))

    def has(self, *names: str) -> bool:
        return any(option.name in names for option in self.options)

    def value(self, *names: str) -> str | None:
        """Returns the last value that the option was given, which is the one that llama-server uses."""
        values = [value for option in self.options if option.name in names for value in option.values]
        return values[-1] if values else None

    def count(self, *names: str) -> int | None:
        """Returns the option's value if that is a whole number from 0 up, and otherwise None."""
        value = self.value(*names)
        return int(value) if value and value.isdigit() else None

    def words_without(self, *names: str) -> list[str]:
        """Returns the command line without these options and their values."""
        words: list[str] = []
        for option in _parse_options(self.words):
            if option.name not in names:
                words += [option.name, *option.values]
        return [word for word in words if word]

    def state_settings(self) -> list[list[str]]:
        """Returns the options that may change KV, for the model's identity. The operator's order does not matter."""
        relevant = [
            option for option in self.options if not _is_among(option.name, f"{_KV_NEUTRAL} {_ADAPTER_OPTIONS}")
        ]
        relevant.sort(key=lambda option: option.name)
        return [[option.name, *with_files_hashed(option.values)] for option in relevant]


def with_files_hashed(words: Sequence[str]) -> list[str]:
    """Splits the words into their parts, and replaces each part that names a file with the hash of its content.

    A control vector is thus known by what it holds. A word may list several, with scales: `FILE:SCALE,FILE:SCALE`.
    """
    parts: list[str] = []
    for word in words:
        for item in word.split(","):
            parts += item.rsplit(":", 1)
    return [content_hash(Path(part)).hex() if os.path.isfile(part) else part for part in parts]


def _parse_options(words: Sequence[str]) -> list[Option]:
    """Groups a command line into options. Any words before the first option make one with an empty name."""
    options: list[Option] = []
    for word in words:
        if _OPTION_NAME.match(word):
            options.append(Option(word.replace("_", "-"), ()))
        else:
            last = options.pop() if options else Option("", ())
            options.append(Option(last.name, (*last.values, word)))
    return options


def _config_files() -> list[Path]:
    """Returns the files from which newer builds take options, before they read the command line."""
    user_folder = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"))
    paths = (folder / "llama.cpp" / "config.ini" for folder in (Path("/etc"), user_folder))
    return [path for path in paths if os.path.isfile(path)]


def _read_config(path: Path) -> list[Option]:
    """Returns the options that a config file sets for every model. A named preset's section does not apply."""
    try:
        lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    except OSError as error:
        raise StartupError(f"Cannot read {path}, which llama-server takes options from: {error.strerror}.") from error
    logger.info("Newer builds of llama-server also take options from %s", path)
    options = []
    section = "*"
    for line in lines:
        parsed = _CONFIG_LINE.match(line)
        if parsed is None:
            continue
        if parsed["key"] is None:
            section = parsed["section"].strip()
        elif section in ("*", "default"):
            option = _config_option(parsed["key"], parsed["value"].strip(), path)
            if option is not None:
                options.append(option)
    return options


def _config_option(key: str, value: str, path: Path) -> Option | None:
    """Returns the option that a config file's line sets, or None if the line has no effect. It may be refused.

    A key is an option's name without its dashes, so both the long and the short spelling are tried.
    """
    if key.isupper() and "_" in key:  # the name of an environment variable, which llama-server takes as a key too
        raise StartupError(f"{path} sets {key}, which preheat cannot check. Use the flag's name, such as ctx-size.")
    spellings = [Option(dashes + key.replace("_", "-"), (value,)) for dashes in ("--", "-")]
    if any(_is_among(option.name, _OVERRIDDEN) for option in spellings):
        return None
    is_turned_off = value.lower() in _FALSE_VALUES
    for option in spellings:
        if reason := _refusal_reason(option):
            if is_turned_off:
                return None
            raise StartupError(f"{path} sets {key} for llama-server, which is refused: {reason}. Remove that line.")
    # preheat asks only whether these switches are present, so one that is turned off must be absent.
    if is_turned_off and any(option.name in (*UNIFIED, *EMBEDDINGS, *RERANK, *ADAPTERS_OFF) for option in spellings):
        return None
    return next((option for option in spellings if _is_among(option.name, _KV_NEUTRAL)), spellings[0])


def _refusal_reason(option: Option) -> str | None:
    """Returns why the option is refused, or None if it is allowed."""
    if any(_SHARED_DRAFT_KINDS.intersection(value.split(",")) for value in option.values):
        return "it passes state between tenants"
    for reason, names in _REFUSED_BY_REASON.items():
        if _is_among(option.name, names):
            return reason
    return None


def _is_among(name: str, table: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in table.split())
