"""The operator's options for llama-server: which are refused, and which change the state that it computes."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple, Self

from preheat.backends.llamacpp.gguf import content_hash
from preheat.errors import StartupError

logger = logging.getLogger(__name__)

SLOTS = ("-np", "--parallel")
CONTEXT = ("-c", "--ctx-size")
UNIFIED = ("-kvu", "--kv-unified")
CHECKPOINTS = ("-ctxcp", "--ctx-checkpoints", "--swa-checkpoints")
MICRO_BATCH = ("-ub", "--ubatch-size")
PROJECTOR = ("-mm", "--mmproj")
EMBEDDINGS = ("--embedding", "--embeddings")
RERANK = ("--rerank", "--reranking")

# In these tables a name that ends in * stands for all that start so.
_REFUSED = {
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
_SHARED_DRAFTS = {"ngram-mod", "ngram-cache"}
# A config file may set these, since preheat's command line overrides them.
_OVERRIDDEN = "--host --port --slot-save-path --cache-ram -cram -m --model --webui --ui --no-jinja"
# An option that is not known to leave the stored bytes alone is taken to change them.
_SAME_STATE = (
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
_CONFIG_LINE = re.compile(r"\s*(?:\[(?P<section>[^]]*)\]|(?P<key>[\w.-]+)\s*=\s*(?P<value>[^;#]*))")
_FALSE = ("false", "off", "0", "disabled")


class Option(NamedTuple):
    name: str
    values: tuple[str, ...]


@dataclass(frozen=True)
class Flags:
    words: tuple[str, ...]
    """These go on llama-server's command line."""
    options: tuple[Option, ...]
    """These are all that will apply, in order: those of its config files, and then the words."""

    @classmethod
    def checked(cls, extra: Sequence[str]) -> Self:
        """Raises `StartupError` for an option that is refused. llama-server wants `--flag=value` as two words."""
        words = [part for word in extra for part in (word.split("=", 1) if word.startswith("--") else [word])]
        given = _options_of(words)
        for option in given:
            if reason := _refusal(option):
                spelled = next(word for word in words if word.replace("_", "-") == option.name)
                raise StartupError(f"llama-server's {spelled} is refused: {reason}.")
        configured = [option for path in config_files() for option in _read_config(path)]
        return cls(tuple(words), (*configured, *given))

    def has(self, *names: str) -> bool:
        return any(option.name in names for option in self.options)

    def value(self, *names: str) -> str | None:
        values = [value for option in self.options if option.name in names for value in option.values]
        return values[-1] if values else None

    def count(self, *names: str) -> int | None:
        value = self.value(*names)
        return int(value) if value and value.isdigit() else None

    def words_without(self, *names: str) -> list[str]:
        kept = (option for option in _options_of(self.words) if option.name not in names)
        return [word for option in kept for word in (option.name, *option.values) if word]

    def state_settings(self) -> list[list[str]]:
        """Returns the options that may change KV, in an order that does not depend on the operator's."""
        relevant = (option for option in self.options if not _is_among(option.name, _SAME_STATE))
        return [[name, *with_files_hashed(values)] for name, values in sorted(relevant, key=lambda each: each.name)]


def with_files_hashed(words: Sequence[str]) -> list[str]:
    """Replaces each file that the words name, such as an adapter, with its content's hash."""
    parts = (part for word in words for item in word.split(",") for part in item.rsplit(":", 1))
    return [content_hash(Path(part)).hex() if os.path.isfile(part) else part for part in parts]


def config_files() -> list[Path]:
    """Returns the files from which newer builds take options, before the command line."""
    user_folder = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"))
    paths = (folder / "llama.cpp" / "config.ini" for folder in (Path("/etc"), user_folder))
    return [path for path in paths if os.path.isfile(path)]


def _options_of(words: Sequence[str]) -> list[Option]:
    options: list[Option] = []
    for word in words:
        if re.match(r"--?[a-zA-Z]", word):
            options.append(Option(word.replace("_", "-"), ()))
        else:
            name, values = options.pop() if options else Option("", ())
            options.append(Option(name, (*values, word)))
    return options


def _read_config(path: Path) -> list[Option]:
    """A key is a flag's name without its dashes. Only the lines for every model apply, not a named preset's."""
    try:
        lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    except OSError as error:
        raise StartupError(f"Cannot read {path}, which llama-server takes options from: {error.strerror}.") from error
    logger.info("Newer builds of llama-server also take options from %s", path)
    options, section = [], "*"
    for line in filter(None, map(_CONFIG_LINE.match, lines)):
        if line["key"] is None:
            section = line["section"].strip()
        elif section in ("*", "default"):
            options += _configured(line["key"], line["value"].strip(), path)
    return options


def _configured(key: str, value: str, path: Path) -> list[Option]:
    if key.isupper() and "_" in key:
        raise StartupError(f"{path} sets {key}, which preheat cannot check. Use the flag's name, such as ctx-size.")
    spellings = [Option(dashes + key.replace("_", "-"), (value,)) for dashes in ("--", "-")]
    if any(_is_among(option.name, _OVERRIDDEN) for option in spellings):
        return []
    if reason := next(filter(None, map(_refusal, spellings)), None):
        if value.lower() in _FALSE:
            return []
        raise StartupError(f"{path} sets {key} for llama-server, which is refused: {reason}. Remove that line.")
    if value.lower() in _FALSE and any(option.name in (*UNIFIED, *EMBEDDINGS, *RERANK) for option in spellings):
        return []
    return [next((option for option in spellings if _is_among(option.name, _SAME_STATE)), spellings[0])]


def _refusal(option: Option) -> str | None:
    if _SHARED_DRAFTS & {kind for value in option.values for kind in value.split(",")}:
        return "it passes state between tenants"
    return next((reason for reason, names in _REFUSED.items() if _is_among(option.name, names)), None)


def _is_among(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())
