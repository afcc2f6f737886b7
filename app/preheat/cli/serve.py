"""`preheat serve`"""

from collections.abc import Callable
from functools import partial
from typing import Any

import click

from preheat.cli.logs import set_up_log
from preheat.config import Settings, load_settings
from preheat.config.settings import DEFAULT_MODEL
from preheat.utils.memory import garbage_collection_paused
from preheat.utils.units import format_duration, format_size

_METAVARS = {
    "host": "HOST",
    "device": "auto|gpu|cpu",
    "cache_dir": "DIR",
    "llama_server": "PATH",
    "llama_args": "FLAGS",
    "shared_cache": "URL",
    "cors_origins": "ORIGINS",
    "log_format": "plain|json",
    **dict.fromkeys(("device_cache", "ram_cache", "disk_cache", "max_body", "response_store"), "SIZE"),
    **dict.fromkeys(("cache_max_age", "drain_time", "upstream_timeout", "shared_timeout"), "TIME"),
}
_FORMATS: dict[str, Callable[[Any], str]] = {"SIZE": format_size, "TIME": format_duration}


def _settings_options(command: Callable[..., None]) -> Callable[..., None]:
    """Values stay text here, so that flags, variables and the file are all checked in one place."""
    for key, field in reversed(Settings.model_fields.items()):
        if (text := field.description) is None:
            continue
        name, metavar = key.replace("_", "-"), _METAVARS.get(key, "N")
        if field.annotation is bool:
            option = click.option(f"--{name}/--no-{name}", default=None, help=text)
        else:
            if isinstance(field.default, str | int | float):
                text += f" [default: {_FORMATS.get(metavar, str)(field.default)}]"
            option = click.option(f"--{name}", metavar=metavar, help=text)
        command = option(command)
    return command


@click.command(
    epilog=f"With no MODEL, it serves {DEFAULT_MODEL}. Each option is also a PREHEAT_* variable and a key "
    "of the TOML file. A flag beats a variable, which beats the file."
)
@click.argument("model", nargs=-1)
@click.option("--config", metavar="FILE", help="A TOML file of settings, models and tenants.")
@_settings_options
def serve(config: str | None, **flags: Any) -> None:
    """Serve each MODEL: a Hugging Face id, a folder, a GGUF, an ONNX export, or an OpenAI-compatible server's URL."""
    load = partial(load_settings, {key: value for key, value in flags.items() if value not in (None, ())}, config)
    set_up_log((settings := load()).log_format)
    with garbage_collection_paused():
        from preheat.api import server  # slow to import, and --help needs none of it

    server.serve(settings, load)
