"""Every setting, with its default and its meaning. The command line's options are made from these."""

import os
import shlex
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    StringConstraints,
    model_validator,
)

from preheat.utils.units import DAY, GIB, MIB, parse_duration, parse_size

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
UNNAMED_POOL = "upstream"

DeviceChoice = Literal["auto", "gpu", "cpu"]
LogFormat = Literal["plain", "json"]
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
    elif value.startswith("file:"):
        path = os.path.expanduser(value.removeprefix("file:").strip())
        try:
            value = Path(path).read_text(encoding="utf-8-sig", errors="replace").strip()
        except OSError as error:
            raise ValueError(f"cannot read {path}: {error.strerror}") from None
    if not (value and value.isascii() and value.isprintable()):
        raise ValueError("a key must be printable ASCII, as it travels in an HTTP header, and not empty")
    return SecretStr(value)


def _shared_url(secret: SecretStr) -> SecretStr | None:
    """It may hold a password, so no message quotes it."""
    if (url := secret.get_secret_value()) == "0":
        return None
    from valkey.connection import parse_url  # slow to import

    try:
        parts = urlsplit(url)
        if parts.port != 0 and (parts.path if parts.scheme == "unix" else parts.hostname):
            parse_url(url)
            return secret
    except ValueError:
        pass
    raise ValueError("write it like valkey://host:6379, or with valkeys (TLS), redis, rediss or unix")


def _origin(text: str) -> str:
    parts = urlsplit(text.strip().lower())
    if text.strip() != "*" and not (parts.scheme and parts.netloc and parts.path in ("", "/")):
        raise ValueError(f"{text!r} is not an origin; write it like https://chat.example.com")
    return f"{parts.scheme}://{parts.netloc}" if parts.scheme else "*"


Size = Annotated[int, BeforeValidator(lambda value: parse_size(str(value)))]
Duration = Annotated[float, BeforeValidator(lambda value: parse_duration(str(value)))]
Folder = Annotated[Path, AfterValidator(lambda path: Path(os.path.expanduser(path)).absolute())]
Secret = Annotated[SecretStr, AfterValidator(_resolve_secret)]
SharedUrl = Annotated[Secret, BeforeValidator(str), AfterValidator(_shared_url)]
Origins = Annotated[
    list[Annotated[str, AfterValidator(_origin)]],
    BeforeValidator(lambda value: value.replace(",", " ").split() if isinstance(value, str) else value),
]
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
    tenant_keys: dict[Text, Secret] = {}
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
    max_concurrent: int | None = Field(None, gt=0)
    tokens_per_minute: int | None = Field(None, gt=0)
    models: Annotated[list[Text], _one_or_many] | None = None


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
    shared_cache: SharedUrl | None = Field(None, description="A tier that replicas share, such as valkey://host:6379.")
    shared_timeout: Duration = Field(0.25, gt=0, description="How long a request waits for a look-up in it.")
    llama_server: Text = Field("llama-server", description="The program that runs GGUF models.")
    llama_args: Words = Field([], description='More flags for it, such as "-np 8 -c 65536".')
    upstream_timeout: Duration = Field(600, gt=0, description="How long an upstream may stay silent.")
    allow_remote: bool = Field(
        False, description="Without tenants, also serve other machines, containers and web pages."
    )
    cors_origins: Origins = Field([], description="The web pages that may call it, separated by commas, or *.")
    log_format: Annotated[LogFormat, _one_of(LogFormat)] = Field("plain", description="Of the log, on standard error.")
    log_requests: bool = Field(True, description="Log a line for each request, with no text or key.")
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

    @model_validator(mode="after")
    def _names_are_known(self) -> Self:
        served = self.served_models
        for name, tenant in self.tenants.items():
            for model in set(tenant.models or ()) - served.keys():
                if UNNAMED_POOL not in served:  # which offers its upstreams' own names
                    raise ValueError(f"tenants.{name}.models has {model!r}; did you mean {nearest(model, served)!r}?")
        for name, own in self.models.items():
            for tenant_name in own.tenant_keys.keys() - self.tenants.keys():
                raise ValueError(f"models.{name}.tenant_keys has {tenant_name!r}, and there is no such tenant")
        return self

    @model_validator(mode="after")
    def _keys_are_distinct(self) -> Self:
        owners = {self.admin_key: "admin_key"}
        for name, tenant in self.tenants.items():
            for key in tenant.keys:
                if (owner := owners.setdefault(key, f"tenants.{name}")) != f"tenants.{name}":
                    raise ValueError(f"{owner} and tenants.{name} have the same key; give each its own")
        return self

    @property
    def cache_quotas(self) -> dict[str, int]:
        """These are the bytes that each tenant with a quota may take in a tier."""
        return {name: tenant.cache_quota for name, tenant in self.tenants.items() if tenant.cache_quota is not None}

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
            short = (
                os.path.basename(os.path.abspath(source)).removesuffix(".gguf").removesuffix(".onnx")
                if is_local
                else source
            )
            name = source if source in self.models or short in served else short
            served[name] = self.models.get(source) or ModelSettings(source=[source])
        return served
