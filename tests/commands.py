"""Runs the command line inside the test's process."""

from click.testing import CliRunner, Result

from quantkit.cli import cli


def run_cli(*args, input=None, env=None) -> Result:
    """Give `.exit_code`, `.stdout` and `.stderr`. What would show the user a traceback is raised."""
    arguments = [str(arg) for arg in args]
    return CliRunner().invoke(
        cli, arguments, input=input, env=env, catch_exceptions=False, prog_name="quantkit"
    )
