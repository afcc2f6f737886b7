"""`preheat serve` runs the server. Its options are generated from the fields of `Settings`."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, get_args, get_origin

import click
from pydantic.fields import FieldInfo

from preheat.cli.logs import set_up_log
from preheat.config import Settings, load_settings
from preheat.config.settings import DEFAULT_MODEL
from preheat.config.values import ValueHelp
from preheat.utils.memory import garbage_collection_paused

_Command = Callable[..., None]


def _with_settings_options(command: _Command) -> _Command:
    """Gives the command an option for each setting that has a description."""
    for key, field in reversed(Settings.model_fields.items()):  # click lists the last option that was added first
        if field.description is not None:
            command = _option_for(key, field, field.description)(command)
    return command


def _option_for(key: str, field: FieldInfo, help_text: str) -> Callable[[_Command], _Command]:
    """Returns a setting's option. Its value stays text, so that `Settings` checks flags, variables and files alike.

    The option has no default of its own, which would override the environment and the file.
    """
    flag = key.replace("_", "-")
    if field.annotation is bool:
        return click.option(f"--{flag}/--no-{flag}", default=None, help=help_text)
    value_help = _find_value_help(field.rebuild_annotation()) or ValueHelp("N")
    if isinstance(field.default, str | int | float):
        help_text += f" [default: {value_help.format_default(field.default)}]"
    return click.option(f"--{flag}", metavar=value_help.metavar, help=help_text)


def _find_value_help(annotation: Any) -> ValueHelp | None:
    """Searches a setting's type for its `ValueHelp`. A `Literal` needs none, since its choices are listed."""
    if isinstance(annotation, ValueHelp):
        return annotation
    if get_origin(annotation) is Literal:
        return ValueHelp("|".join(get_args(annotation)))
    for argument in get_args(annotation):
        if value_help := _find_value_help(argument):
            return value_help
    return None


@click.command(
    epilog=f"With no MODEL, it serves {DEFAULT_MODEL}. Each option is also a PREHEAT_* variable and a key "
    "of the TOML file. A flag beats a variable, which beats the file."
)
@click.argument("model", nargs=-1)
@click.option("--config", metavar="FILE", help="A TOML file of settings, models and tenants.")
@_with_settings_options
def serve(config: str | None, **flags: Any) -> None:
    """Serve each MODEL: a Hugging Face id, a folder, a GGUF, an ONNX export, or an OpenAI-compatible server's URL.

    vllm:MODEL serves an id or a folder on vLLM.
    """
    given_flags = {key: value for key, value in flags.items() if value not in (None, ())}
    read_settings = partial(load_settings, given_flags, config)  # the server calls it again for each reload
    settings = read_settings()
    set_up_log(settings.log_format)
    with garbage_collection_paused():
        from preheat.api import server  # it is slow to import, and --help needs none of it

    server.serve(settings, read_settings)
