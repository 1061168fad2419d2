"""Progress on standard error."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_T = TypeVar("_T")


def progress_bar(show: bool = True) -> Progress:
    """A bar that appears only on a terminal or in a notebook, and leaves nothing behind."""
    console = Console(stderr=True)
    is_shown = show and (console.is_terminal or console.is_jupyter)
    console.quiet = not is_shown  # rich 13 ends a disabled bar with an empty line
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=2,
        disable=not is_shown,
    )


def track(items: Iterable[_T], description: str, show: bool = True) -> Iterator[_T]:
    """`items`, with a bar that is redrawn between them only, so that no thread disturbs a timing."""
    listed = list(items)
    bar = progress_bar(show)
    bar.live.auto_refresh = False
    with bar:
        task = bar.add_task(description, total=len(listed))
        for item in listed:
            yield item
            bar.update(task, advance=1, refresh=True)
