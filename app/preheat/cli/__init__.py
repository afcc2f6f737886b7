"""This package is the `preheat` command. Each subcommand has a module, and a command's docstring is its help text."""

from importlib import import_module
from typing import Any

import click

from preheat.cli.logs import set_up_log
from preheat.errors import StartupError

_SUBCOMMANDS = ("serve", "warm", "misses", "cache")
"""Each is defined under this name, in the module of this name."""


class _MainGroup(click.Group):
    """This group imports only the subcommand that is run, so that a client does not wait for the server's libraries.

    It shows a subcommand's `StartupError` as a plain message, with no traceback.
    """

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_SUBCOMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _SUBCOMMANDS:
            return None
        command: click.Command = getattr(import_module(f"{__name__}.{cmd_name}"), cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except StartupError as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_MainGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="preheat")
def main() -> None:
    """An OpenAI-compatible gateway with a per-tenant prompt cache."""
    set_up_log("plain")  # loading the settings may log, before they have said which format to use
