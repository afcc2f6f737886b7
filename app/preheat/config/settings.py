"""This module declares every setting, with its default and its meaning. The types of the values are in `values.py`."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, model_validator

from preheat.config.values import (
    ONE_OR_MANY,
    Duration,
    Folder,
    LinePatterns,
    Origins,
    ProgramFlags,
    Secret,
    Size,
    Text,
    ValkeyUrl,
    ValueHelp,
    closest_match,
    one_of,
)
from preheat.utils.units import DAY, GIB, MIB

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
UNNAMED_POOL = "upstream"
"""The URLs among the MODEL arguments form one pool of upstreams, which has this name."""
VLLM_PREFIX = "vllm:"
"""A source that starts with this is served by a vLLM that preheat runs."""
RESERVED_TEMPLATE_VARIABLES = {"messages", "tools", "add_generation_prompt"}

DeviceChoice = Literal["auto", "cuda", "gpu", "cpu"]
QuantizeChoice = Literal["int8", "int4"]
LogFormat = Literal["plain", "json"]
UpstreamKind = Literal["vllm", "sglang", "preheat", "openai", "llama.cpp", "ollama", "other"]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
PartitionField = Literal["prompt_cache_key", "user", "safety_identifier"]


def default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "preheat"


def is_url(source: str) -> bool:
    return "://" in source


def is_vllm(source: str) -> bool:
    return source.startswith(VLLM_PREFIX) and not is_url(source)


class _SettingsTable(BaseModel):
    """This is one table of the TOML file. It takes `-` for `_` in a key, and refuses a key that it does not know."""

    model_config = ConfigDict(frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            raise ValueError("it must be a table of keys and values")
        values = {key.replace("-", "_"): value for key, value in values.items()}
        for key in values:
            if key in cls.model_fields:
                continue
            if key in Settings.model_fields:
                raise ValueError(f"the key {key!r} belongs at the top of the file, above the first [table]")
            raise ValueError(f"unknown key {key!r}; did you mean {closest_match(key, cls.model_fields)!r}?")
        return values


class RequestDefaults(_SettingsTable):
    """A request that leaves one of these fields out gets it from `[models.NAME.defaults]`, on any API.

    They have the names and the ranges that they have in chat completions.
    """

    model_config = ConfigDict(allow_inf_nan=False)

    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    logit_bias: dict[Annotated[str, Field(pattern=r"^\d+$")], Annotated[float, Field(ge=-100, le=100)]] | None = None
    seed: int | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    stop: Annotated[list[Annotated[str, Field(max_length=1024)]], ONE_OR_MANY, Field(max_length=64)] | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Annotated[ReasoningEffort, one_of(ReasoningEffort)] | None = None
    chat_template_kwargs: dict[str, JsonValue] | None = None
    prompt_cache_retention: Literal["in_memory", "24h"] | None = None

    @model_validator(mode="before")
    @classmethod
    def _take_other_spellings(cls, values: Any) -> Any:
        """Takes the names under which people also know two of the fields. This runs before the keys are checked."""
        if not isinstance(values, dict):
            return values
        values = {key.replace("-", "_"): value for key, value in values.items()}
        if "max_completion_tokens" in values:
            values["max_tokens"] = values.pop("max_completion_tokens")
        if "enable_thinking" in values and isinstance(variables := values.get("chat_template_kwargs", {}), dict):
            values["chat_template_kwargs"] = {"enable_thinking": values.pop("enable_thinking"), **variables}
        return values

    @model_validator(mode="after")
    def _check_template_variables(self) -> Self:
        variables = self.chat_template_kwargs or {}
        if reserved := RESERVED_TEMPLATE_VARIABLES & variables.keys():
            raise ValueError(f"chat_template_kwargs has {reserved.pop()}, which is preheat's to set")
        if not isinstance(variables.get("enable_thinking", False), bool):  # a template would take "false" for true
            raise ValueError("enable_thinking must be true or false, with no quotes")
        return self


class ModelSettings(_SettingsTable):
    """These are the settings of one model, from its table `[models.NAME]`."""

    source: Annotated[list[Text], ONE_OR_MANY, Field(min_length=1)]
    """This is a Hugging Face id or a path, either of which may follow `vllm:`; or the URLs of a pool of upstreams."""
    api_key: Secret | None = None
    """This key is sent to the upstreams."""
    tenant_keys: dict[Text, Secret] = {}
    """A tenant that is named here has its own key for the upstreams, in place of `api_key`."""
    upstream_model: Text | None = None
    """The upstreams know the model by this name."""
    upstream_kind: Annotated[UpstreamKind, one_of(UpstreamKind)] | None = None
    """This says which server the upstreams run. Without it, that is detected."""
    tokenizer: Text | None = None
    """With the upstream model's tokenizer, from a folder or the hub, the router compares prompts by their tokens."""
    llama_args: ProgramFlags = []
    """These flags go to this model's llama-server, after those for all models."""
    vllm_args: ProgramFlags = []
    """These flags go to this model's vLLM, after those for all models."""
    quantize: Annotated[QuantizeChoice, one_of(QuantizeChoice)] | None = None
    """This model's weights are quantized as they load. It takes the place of the setting for all models."""
    sort_tools: bool = False
    """This puts a request's tools in a fixed order, so that a client that shuffles them still hits the cache."""
    defer: LinePatterns = []
    """The lines of a system text that match move to the start of the first user message."""
    defaults: RequestDefaults = RequestDefaults()

    @model_validator(mode="after")
    def _check_that_only_urls_are_pooled(self) -> Self:
        if len(self.source) > 1 and not all(map(is_url, self.source)):
            raise ValueError("several sources must all be URLs")
        return self


class TenantSettings(_SettingsTable):
    """These are the settings of one tenant, from its table `[tenants.NAME]`. A limit that is None does not apply."""

    keys: Annotated[list[Secret], ONE_OR_MANY, Field(min_length=1)]
    """A request with any of these API keys belongs to the tenant."""
    cache_quota: Size | None = None
    """The tenant may take this many bytes in each tier."""
    partition_by: Annotated[list[Annotated[PartitionField, one_of(PartitionField)]], ONE_OR_MANY] = []
    """Requests that differ in one of these fields get separate namespaces, and so share no cached prefix."""
    explain_cached_text: bool = False
    """This lets `/cache/explain` quote the cached prompt, which another of the tenant's users may have sent."""
    max_concurrent: int | None = Field(None, gt=0)
    tokens_per_minute: int | None = Field(None, gt=0)
    models: Annotated[list[Text], ONE_OR_MANY] | None = None
    """The tenant may use only these models."""
    defer: LinePatterns = []
    """These apply to the tenant's requests, together with those of the model."""


class Settings(_SettingsTable):
    """These are all of a server's settings. A field with a description is also an option, and that is its help text."""

    host: Annotated[Text, ValueHelp("HOST")] = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="The port to listen on; 0 takes a free one.")
    device: Annotated[DeviceChoice, one_of(DeviceChoice)] = Field(
        "auto", description="Where to compute. gpu is any GPU, through wgpu. auto takes the first that works."
    )
    quantize: Annotated[QuantizeChoice, one_of(QuantizeChoice)] | None = Field(
        None, description="Quantize a 16-bit checkpoint's weights as they load, to fit a smaller GPU."
    )
    device_cache: Size = Field(
        4 * GIB, gt=0, description="The device's pool of KV pages. It shrinks if it does not fit."
    )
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
    shared_cache: ValkeyUrl | None = Field(None, description="A tier that replicas share, such as valkey://host:6379.")
    shared_timeout: Duration = Field(
        0.25, gt=0, description="How long a request waits for a look-up in the shared tier."
    )
    llama_server: Annotated[Text, ValueHelp("PATH")] = Field(
        "llama-server", description="The program that runs GGUF models."
    )
    llama_args: ProgramFlags = Field([], description='More flags for llama-server, such as "-np 8 -c 65536".')
    vllm: Annotated[Text, ValueHelp("PATH")] = Field("vllm", description="The program that runs vllm: models.")
    vllm_args: ProgramFlags = Field([], description='More flags for vLLM, such as "--tensor-parallel-size 2".')
    upstream_timeout: Duration = Field(600, gt=0, description="How long an upstream may stay silent.")
    allow_remote: bool = Field(
        False, description="Without tenants, also serve other machines, containers and web pages."
    )
    cors_origins: Origins = Field(
        [], description="The web pages that may call the server, separated by commas. * is a wildcard."
    )
    log_format: Annotated[LogFormat, one_of(LogFormat)] = Field(
        "plain", description="The format of the log, on standard error."
    )
    log_requests: bool = Field(True, description="Log a line for each request, with no text or key.")
    response_store: Size = Field(256 * MIB, description="The memory for responses that later ones can continue.")
    max_body: Size = Field(16 * MIB, gt=0, description="The largest request body.")
    max_messages: int = Field(10_000, gt=0, description="The most messages in a request.")
    max_queue: int = Field(1024, gt=0, description="The most requests that a model runs or keeps waiting.")
    drain_time: Duration = Field(30, description="How long requests get to finish after SIGTERM.")
    admin_key: Secret | None = None
    """This key may see and purge every tenant's cache."""
    salt_key: Secret | None = None
    """The cache salts that upstreams are sent are derived from this secret."""
    upstream_key: Secret | None = None
    """This API key is sent to the upstreams whose URLs are in `model`."""
    defer: LinePatterns = []
    """These apply to every model, together with its own."""
    model: Annotated[list[Text], ONE_OR_MANY] = []
    """This holds the command's MODEL arguments. See `served_models`."""
    models: dict[Text, ModelSettings] = {}
    tenants: dict[Text, TenantSettings] = {}

    @model_validator(mode="after")
    def _check_models_of_tenants(self) -> Self:
        served = self.served_models
        if UNNAMED_POOL in served:  # that pool offers its upstreams' own models, whose names are not known yet
            return self
        for tenant_name, tenant in self.tenants.items():
            for model_name in tenant.models or ():
                if model_name not in served:
                    suggestion = closest_match(model_name, served)
                    raise ValueError(f"tenants.{tenant_name}.models has {model_name!r}; did you mean {suggestion!r}?")
        return self

    @model_validator(mode="after")
    def _check_tenants_of_models(self) -> Self:
        for model_name, model in self.models.items():
            for tenant_name in model.tenant_keys:
                if tenant_name not in self.tenants:
                    raise ValueError(
                        f"models.{model_name}.tenant_keys has {tenant_name!r}, and there is no such tenant"
                    )
        return self

    @model_validator(mode="after")
    def _check_that_no_key_is_shared(self) -> Self:
        owners_by_key = {self.admin_key: "admin_key"}
        for tenant_name, tenant in self.tenants.items():
            owner = f"tenants.{tenant_name}"
            for key in tenant.keys:
                first_owner = owners_by_key.setdefault(key, owner)
                if first_owner != owner:
                    raise ValueError(f"{first_owner} and {owner} have the same key; give each its own")
        return self

    @property
    def cache_quotas(self) -> dict[str, int]:
        """Returns the bytes that each tenant with a quota may take in a tier."""
        return {name: tenant.cache_quota for name, tenant in self.tenants.items() if tenant.cache_quota is not None}

    @property
    def served_models(self) -> dict[str, ModelSettings]:
        """Returns the models to serve, by the names that clients send.

        Each entry of `model` is the name of a table in `models`, or else a source. With no entries, every table is
        served; with no tables either, the default model is.
        """
        if self.models and not self.model:
            return self.models
        served: dict[str, ModelSettings] = {}
        sources = list(dict.fromkeys(self.model or [DEFAULT_MODEL]))
        urls = [source for source in sources if is_url(source)]
        for source in sources:
            if is_url(source):
                served[UNNAMED_POOL] = ModelSettings(source=urls, api_key=self.upstream_key)
            elif source in self.models:
                served[source] = self.models[source]
            else:
                short_name = _short_name(source.removeprefix(VLLM_PREFIX))
                is_taken = short_name in served or (is_vllm(source) and short_name in sources)
                name = source if is_taken else short_name
                served[name] = ModelSettings(source=[source])
        return served


def _short_name(source: str) -> str:
    """Returns a local model's file or folder name, without its extension. A Hugging Face id stays whole."""
    if not os.path.exists(source):
        return source
    return os.path.basename(os.path.abspath(source)).removesuffix(".gguf").removesuffix(".onnx")
