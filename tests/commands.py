"""Runs the command line inside the test's process."""

import click
from click.testing import CliRunner, Result

from quantkit.cli import cli


def run_cli(*args, input=None, env=None) -> Result:
    """Give `.exit_code`, `.stdout` and `.stderr`. What would show the user a traceback is raised."""
    arguments = [str(arg) for arg in args]
    return CliRunner().invoke(
        cli, arguments, input=input, env=env, catch_exceptions=False, prog_name="quantkit"
    )


def root_context() -> click.Context:
    """A command remembers the help flags of its first context, so that must have `quantkit` as its parent."""
    return click.Context(cli, **cli.context_settings)
