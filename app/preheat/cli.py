"""The `preheat` command."""

import logging
from collections.abc import Callable
from typing import Any

import click

from preheat.config import Settings, load_settings
from preheat.config.settings import DEFAULT_MODEL
from preheat.errors import StartupError
from preheat.sizes import format_size

_SIZES = ("device_cache", "max_body")
_METAVARS = {
    "host": "HOST",
    "device": "auto|gpu|cpu",
    "shared_cache": "URL",
    **dict.fromkeys(_SIZES, "SIZE"),
}


def _settings_options(command: Callable[..., None]) -> Callable[..., None]:
    """Values stay text here, so that flags, variables and the file are all checked in one place."""
    for key, field in reversed(Settings.model_fields.items()):
        if field.description is None:
            continue
        name = key.replace("_", "-")
        if field.annotation is bool:
            option = click.option(f"--{name}/--no-{name}", default=None, help=field.description)
        else:
            default = format_size(field.default) if key in _SIZES and field.default else field.default
            text = field.description if default is None else f"{field.description} [default: {default}]"
            option = click.option(f"--{name}", metavar=_METAVARS.get(key, "N"), help=text)
        command = option(command)
    return command


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="preheat")
def main() -> None:
    """An OpenAI-compatible gateway with a per-tenant prompt cache."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("preheat").setLevel(logging.INFO)


@main.command(
    epilog=f"With no MODEL, it serves {DEFAULT_MODEL}. Each option is also a PREHEAT_* variable and a key "
    "of the TOML file. A flag beats a variable, which beats the file."
)
@click.argument("model", nargs=-1)
@click.option("--config", metavar="FILE", help="A TOML file of settings, models and tenants.")
@_settings_options
def serve(config: str | None, **flags: Any) -> None:
    """Serve each MODEL: a Hugging Face id, or a folder."""
    from preheat.api import server  # slow to import, and --help needs none of it

    try:
        server.serve(load_settings({key: v for key, v in flags.items() if v not in (None, ())}, config))
    except StartupError as error:
        raise click.ClickException(str(error)) from error
