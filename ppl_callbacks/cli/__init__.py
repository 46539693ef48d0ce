"""The `ppl-callbacks` command."""

from ppl_callbacks.cli.parser import main

__all__ = ["main"]
