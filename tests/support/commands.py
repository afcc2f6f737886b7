"""Runs the commands that call a running server, in the test's own process."""

from click.testing import CliRunner

from preheat.cli import main


def run_client(command, url, key, *arguments, **options):
    """Runs `preheat COMMAND` with the server and the key in its environment. `options` go to `CliRunner.invoke`."""
    environment = {"PREHEAT_URL": url, "PREHEAT_API_KEY": key}
    return CliRunner().invoke(main, [command, *map(str, arguments)], env=environment, catch_exceptions=False, **options)
