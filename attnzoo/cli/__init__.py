"""The `attnzoo` command. Each command parses, calls and prints, and imports torch only in its body."""

import os
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

import attnzoo
from attnzoo.cli import bench, compare, evaluate, listing, maps, profile, sites, train, upscale
from attnzoo.cli.common import import_user_module, note

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
app.command("list")(listing.list_blocks)
app.command()(sites.sites)
app.command()(profile.profile)
app.command()(bench.bench)
app.command()(compare.compare)
app.command()(maps.maps)
app.command()(train.train)
app.command("eval")(evaluate.evaluate)
app.command()(upscale.upscale)


@app.callback(invoke_without_command=True)
def _before_command(
    context: typer.Context,
    imports: Annotated[
        list[str] | None,
        typer.Option("--import", metavar="MODULE", help="A module or .py file that registers blocks of your own."),
    ] = None,
    version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
) -> None:
    """Attention blocks for PyTorch: see where they go, what they cost and what they do.

    Example: attnzoo profile resnet18 --inject rema -R 1.2
    """
    if version or context.invoked_subcommand is None:
        print(attnzoo.__version__ if version else context.get_help())
        raise typer.Exit
    for module in imports or []:
        import_user_module(module)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. Set ATTNZOO_DEBUG=1 for tracebacks."""
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            return app(arguments, prog_name="attnzoo", standalone_mode=False) or 0
        except (KeyboardInterrupt, typer.Abort):
            return 130
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 1
        except Exception as error:
            if os.environ.get("ATTNZOO_DEBUG"):
                raise
            note(f"error: {_one_line(error)}")
            return getattr(error, "exit_code", 1)


def _one_line(error: Exception) -> str:
    if hasattr(error, "format_message"):
        return f"{error.format_message()} See --help."
    explained = isinstance(error, ValueError | TypeError | OSError | ImportError | MemoryError | FloatingPointError)
    return " ".join(f"{error if explained else f'{type(error).__name__}: {error}'}".split())


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    note(f"warning: {' '.join(str(message).split())}")
