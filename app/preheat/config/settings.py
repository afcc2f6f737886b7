"""Every setting, with its default and its meaning. The command line's options are made from these."""

import os
import shlex
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    StringConstraints,
    field_validator,
    model_validator,
)

from preheat.units import DAY, GIB, MIB, parse_duration, parse_size

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
UNNAMED_POOL = "upstream"

DeviceChoice = Literal["auto", "gpu", "cpu"]
UpstreamKind = Literal["vllm", "sglang", "preheat", "openai", "llama.cpp", "ollama", "other"]
PartitionField = Literal["prompt_cache_key", "user", "safety_identifier"]


def nearest(word: str, valid: Iterable[str]) -> str:
    return get_close_matches(word.lower(), list(valid), n=1, cutoff=0)[0]


def default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "preheat"


def is_url(source: str) -> bool:
    return "://" in source


def _one_of(choices: Any) -> BeforeValidator:
    def check(value: object) -> str:
        word, valid = str(value).strip().lower(), get_args(choices)
        if word not in valid:
            raise ValueError(f"{value!r} is not one of {', '.join(valid)}; did you mean {nearest(word, valid)}?")
        return word

    return BeforeValidator(check)


def _resolve_secret(secret: SecretStr) -> SecretStr:
    value = secret.get_secret_value().strip()
    if value.startswith("env:"):
        name = value.removeprefix("env:").strip()
        if not (value := os.environ.get(name, "").strip()):
            raise ValueError(f"the environment variable {name} is not set")
    if not (value and value.isascii() and value.isprintable()):
        raise ValueError("a key must be printable ASCII, as it travels in an HTTP header, and not empty")
    return SecretStr(value)


Size = Annotated[int, BeforeValidator(lambda value: parse_size(str(value)))]
Duration = Annotated[float, BeforeValidator(lambda value: parse_duration(str(value)))]
Folder = Annotated[Path, AfterValidator(lambda path: Path(os.path.expanduser(path)).absolute())]
Secret = Annotated[SecretStr, AfterValidator(_resolve_secret)]
Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
_one_or_many = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
Words = Annotated[list[str], BeforeValidator(lambda value: shlex.split(value) if isinstance(value, str) else value)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _keys_are_known(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            raise ValueError("it must be a table of keys and values")
        values = {key.replace("-", "_"): value for key, value in values.items()}
        for key in values.keys() - cls.model_fields.keys():
            if key in Settings.model_fields:
                raise ValueError(f"the key {key!r} belongs at the top of the file, above the first [table]")
            raise ValueError(f"unknown key {key!r}; did you mean {nearest(key, cls.model_fields)!r}?")
        return values


class ModelSettings(Section):
    source: Annotated[list[Text], _one_or_many, Field(min_length=1)]
    api_key: Secret | None = None
    upstream_model: Text | None = None
    upstream_kind: Annotated[UpstreamKind, _one_of(UpstreamKind)] | None = None
    tokenizer: Text | None = None
    llama_args: Words = []
    sort_tools: bool = False

    @model_validator(mode="after")
    def _only_urls_pool(self) -> Self:
        if len(self.source) > 1 and not all(map(is_url, self.source)):
            raise ValueError("several sources must all be URLs")
        return self


class TenantSettings(Section):
    keys: Annotated[list[Secret], _one_or_many, Field(min_length=1)]
    cache_quota: Size | None = None
    partition_by: Annotated[list[Annotated[PartitionField, _one_of(PartitionField)]], _one_or_many] = []
    explain_cached_text: bool = False


class Settings(Section):
    """A field with a description is also a command-line option."""

    host: Text = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="The port to listen on; 0 takes a free one.")
    device: Annotated[DeviceChoice, _one_of(DeviceChoice)] = Field(
        "auto", description="Where to compute: auto takes a hardware GPU if there is one."
    )
    device_cache: Size = Field(4 * GIB, gt=0, description="The device's pool of pages. It shrinks if it does not fit.")
    ram_cache: Size | None = Field(
        None, description="The RAM tier; 0 turns it off. [default: a quarter of the memory that the models leave]"
    )
    disk_cache: Size | None = Field(
        None, description="The disk tier; 0 turns it off. [default: a quarter of the free space, up to 64 GiB]"
    )
    cache_dir: Folder = Field(
        default_factory=default_cache_dir, description="The disk tier's folder. [default: ~/.cache/preheat]"
    )
    cache_max_age: Duration = Field(7 * DAY, gt=0, description="How long an unused prompt stays cached, in any tier.")
    shared_cache: None = Field(None, description="A tier that replicas share. Not built yet.")
    llama_server: Text = Field("llama-server", description="The program that runs GGUF models.")
    llama_args: Words = Field([], description='More flags for it, such as "-np 8 -c 65536".')
    upstream_timeout: Duration = Field(600, gt=0, description="How long an upstream may stay silent.")
    allow_remote: bool = Field(
        False, description="Without tenants, also serve other machines, containers and web pages."
    )
    response_store: Size = Field(256 * MIB, description="The memory for responses that later ones can continue.")
    max_body: Size = Field(16 * MIB, gt=0, description="The largest request body.")
    max_messages: int = Field(10_000, gt=0, description="The most messages in a request.")
    max_queue: int = Field(1024, gt=0, description="The most requests that a model runs or keeps waiting.")
    drain_time: Duration = Field(30, description="How long requests get to finish after SIGTERM.")
    admin_key: Secret | None = None
    salt_key: Secret | None = None
    upstream_key: Secret | None = None
    model: Annotated[list[Text], _one_or_many] = []
    models: dict[Text, ModelSettings] = {}
    tenants: dict[Text, TenantSettings] = {}

    @field_validator("shared_cache", mode="before")
    @classmethod
    def _no_shared_tier(cls, value: object) -> None:
        if value not in (0, "0"):
            raise ValueError("the shared tier is not built yet")

    @model_validator(mode="after")
    def _keys_are_distinct(self) -> Self:
        owners = {self.admin_key: "admin_key"}
        for name, tenant in self.tenants.items():
            for key in tenant.keys:
                if (owner := owners.setdefault(key, f"tenants.{name}")) != f"tenants.{name}":
                    raise ValueError(f"{owner} and tenants.{name} have the same key; give each its own")
        return self

    @property
    def served_models(self) -> dict[str, ModelSettings]:
        """By the name that clients send. `model` picks from `models`, or names sources of its own."""
        if self.models and not self.model:
            return self.models
        served: dict[str, ModelSettings] = {}
        sources = list(dict.fromkeys(self.model or [DEFAULT_MODEL]))
        urls = [source for source in sources if is_url(source)]
        for source in sources:
            if source in urls:  # together they are one pool
                served[UNNAMED_POOL] = ModelSettings(source=urls, api_key=self.upstream_key)
                continue
            is_local = os.path.exists(source)
            short = os.path.basename(os.path.abspath(source)).removesuffix(".gguf") if is_local else source
            name = source if source in self.models or short in served else short
            served[name] = self.models.get(source) or ModelSettings(source=[source])
        return served
