"""The `surlon` command. Packages add sub-commands through the `surlon.commands` entry points."""

import atexit
import errno
import gc
import io
import sys
from functools import cache
from importlib.metadata import EntryPoints, entry_points, version
from typing import Annotated

import click
import typer
from typer.core import TyperArgument, TyperGroup
from typer.utils import get_params_from_function

from surlon.core.errors import RunError, UserError

_WORKFLOW_ORDER = ("demo", "init", "check", "simulate", "predict", "explain", "evaluate", "compare", "reproduce")


@cache
def _registered() -> EntryPoints:
    return entry_points(group="surlon.commands")


class _EntryPointGroup(TyperGroup):
    def list_commands(self, ctx: click.Context) -> list[str]:
        names = _registered().names
        return [name for name in _WORKFLOW_ORDER if name in names] + sorted(names.difference(_WORKFLOW_ORDER))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _registered().names:
            return None
        command = typer.main.get_command(_registered()[cmd_name].load())
        command.name = cmd_name
        _describe_arguments(command)
        return command


def _describe_arguments(command: click.Command) -> None:
    """With the release of Typer that Flower allows, Click 8.5 blanks an argument's help, or else prints it twice."""
    command.format_arguments = lambda ctx, formatter: None  # type: ignore[method-assign]
    for inner in getattr(command, "commands", {}).values():
        _describe_arguments(inner)
    for argument in command.params:
        if isinstance(argument, TyperArgument) and command.callback and argument.name:
            argument.help = get_params_from_function(command.callback)[argument.name].default.help


def command_app(help: str | None = None) -> typer.Typer:
    """The Typer app behind one entry point: a single command, or a group when it has several."""
    # Typer's own tracebacks print local variables, which may hold patient data.
    return typer.Typer(help=help, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


def examples(*lines: str) -> str:
    """The end of a command's help. Click does not rewrap a paragraph that begins with a backspace."""
    return "\n  ".join([f"\b\nExample{'s' * (len(lines) > 1)}:", *lines])


app = command_app(
    "Train survival models across hospitals, with no patient record leaving a site.\n\n"
    "A study file describes the data, the model and what to predict. Try a study on one machine with `simulate`, and "
    "then run it between hospitals with `server` and `site`. Every command has its own --help."
)
_FIRST_STUDY = examples(
    "surlon demo",
    "surlon init visits.csv --out study.toml",
    "surlon check study.toml",
    "surlon simulate study.toml --out run",
    "surlon predict run/model visits.csv --out risks.csv",
)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"surlon {version('surlon')}")
        raise typer.Exit


@app.callback(cls=_EntryPointGroup, no_args_is_help=True, epilog=_FIRST_STUDY)
def _root(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")] = False,
) -> None:
    pass


def main() -> None:
    # Importing torch and pandas makes a million lasting objects, which the collector would otherwise search again and
    # again, and once more at exit.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    # Even for plain help, Typer would escape its brackets for rich, and print "\[required]".
    typer.core.HAS_RICH = False
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="surlon")
    except (UserError, RunError) as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(error.exit_code)
    except UnicodeEncodeError as error:
        if error.encoding != sys.getfilesystemencoding():
            raise
        typer.echo(f"Error: this locale cannot spell the file name {error.object!a}. Set PYTHONUTF8=1.", err=True)
        sys.exit(UserError.exit_code)
    except OSError as error:
        if error.filename is None:
            raise
        typer.echo(f"Error: {error.filename}: {error.strerror}.", err=True)
        # A full disk passes, so a service manager may try again.
        sys.exit((RunError if error.errno in (errno.ENOSPC, errno.EDQUOT) else UserError).exit_code)
