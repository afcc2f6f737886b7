"""This package is the `preheat` command. Each subcommand has a module, and a command's docstring is its help text."""

from typing import Any

import click

from preheat.cli.cache import cache
from preheat.cli.logs import set_up_log
from preheat.cli.serve import serve
from preheat.errors import StartupError


class _MainGroup(click.Group):
    """This group shows a subcommand's `StartupError` as a plain message, with no traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except StartupError as error:
            raise click.ClickException(str(error)) from error


@click.group(
    cls=_MainGroup,
    commands=[serve, cache],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name="preheat")
def main() -> None:
    """An OpenAI-compatible gateway with a per-tenant prompt cache."""
    set_up_log("plain")  # loading the settings may log, before they have said which format to use
