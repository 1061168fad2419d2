"""What all plots share. matplotlib loads here, when first used."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from attnzoo.utils import storage
from attnzoo.utils.messages import import_extra

if TYPE_CHECKING:
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure

SUFFIXES = (".png", ".pdf", ".svg")
DATA_SUFFIXES = (".json", ".csv")
# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#F0E442", "#555555")

_STYLE = {
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "0.9",
    "legend.frameon": False,
    "pdf.fonttype": 42,
    "text.parse_math": False,  # a $ in a user's label stays a $
    "axes.formatter.use_mathtext": False,
}


def check_output(path: storage.StrPath, also: tuple[str, ...] = ()) -> None:
    """Raise now, before any long run, if a result could not be written to `path`."""
    suffix = Path(path).suffix.lower()
    if suffix not in (*also, *SUFFIXES):
        raise ValueError(f"Cannot write {path}: its name must end in one of {', '.join((*also, *SUFFIXES))}.")
    storage.check_writable(path)
    if suffix in SUFFIXES:
        import_extra("matplotlib", "plot")


@contextlib.contextmanager
def figure(path: storage.StrPath, width: float, height: float) -> Iterator["Figure"]:
    """A figure of this many inches, saved to `path` at the end. pyplot's state is not touched."""
    check_output(path)
    with import_extra("matplotlib", "plot").rc_context(_STYLE):
        drawing = import_extra("matplotlib.figure", "plot").Figure((width, height), layout="constrained")
        yield drawing
        with storage.atomic(path) as temporary:
            drawing.savefig(temporary, dpi=200)


def log_axis(axis: "Axis") -> None:
    """Label a logarithmic axis with plain numbers."""
    ticker = import_extra("matplotlib.ticker", "plot")
    low, high = sorted(axis.get_view_interval())
    axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,), numticks=8))
    axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(ticker.NullFormatter())
