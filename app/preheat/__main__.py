"""This module makes `python -m preheat` run the `preheat` command."""

from preheat.cli import main

main()
