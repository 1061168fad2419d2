"""The result of `attnzoo.benchmark`: its table, files and plot."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from attnzoo.profiling.machine import Machine
from attnzoo.profiling.report import Report, milliseconds
from attnzoo.utils import plotting, storage
from attnzoo.utils.tables import Column, Table, mebibytes, printable

_COLUMNS = [
    Column("name", "Name"),
    Column("shape", "Input"),
    Column("mode", "Mode"),
    Column("dtype", "Dtype"),
    Column("format", "Format"),
    Column("compiled", "Compiled", lambda compiled: "yes" if compiled else ""),
    Column("backend", "Back end"),
    Column("median_ms", "Median ms", milliseconds),
    Column("iqr_ms", "IQR", milliseconds),
    Column("peak_bytes", "Peak MiB", mebibytes),
    Column("saved_bytes", "Saved MiB", mebibytes),
    Column("copy_ms", "Copy ms", milliseconds),
    Column("product_ms", "Product ms", milliseconds),
    Column("over_floor", "Over floor", "{:.1f}×".format),
    Column("error", "Error"),
]


@dataclass
class Timing:
    """One subject under one combination of settings."""

    name: str
    shape: tuple[int, ...]
    mode: str
    dtype: str
    format: str
    compiled: bool
    median_ms: float | None = None
    iqr_ms: float | None = None
    """The interquartile range of the times."""
    peak_bytes: int | None = None
    """The most memory that one call's tensors held at once."""
    saved_bytes: int | None = None
    """In training, the memory that is kept for backward, without the weights."""
    copy_ms: float | None = None
    """Moving the input and output, and in training their gradients, at the machine's copy rate."""
    product_ms: float | None = None
    """The equations' MACs, tripled in training, at the machine's matrix-product rate."""
    error: str | None = None
    """"out of memory", if that is why there are no times."""
    backend: str | None = None
    """Whose kernels our blocks ran, or "reference" if none. None for a subject without our blocks."""

    @property
    def over_floor(self) -> float | None:
        """The median over the larger of the two bounds. Below 1, a fast path does fewer products."""
        return self.median_ms and self.median_ms / max(self.copy_ms or 0, self.product_ms or 0)


@dataclass
class Timings(Report):
    """What `attnzoo.benchmark` measured. Print it for a table, or iterate over its rows."""

    rows: list[Timing]
    """One for each subject in each combination of settings."""
    machine: Machine
    """The device and the versions."""

    def __iter__(self) -> Iterator[Timing]:
        return iter(self.rows)

    def to_dict(self) -> dict[str, Any]:
        """`machine` and `results`, as JSON would hold them."""
        rows = [{**dataclasses.asdict(row), "over_floor": row.over_floor} for row in self.rows]
        return {"machine": self.machine, "results": rows}

    def _table(self) -> Table:
        return Table(
            _COLUMNS, [{**row, "shape": "x".join(map(str, row["shape"]))} for row in self.to_dict()["results"]]
        )

    def _plot(self, path: storage.StrPath) -> None:
        panels = list(dict.fromkeys((row.shape, row.dtype, row.mode) for row in self.rows))
        names = list(dict.fromkeys(row.name for row in self.rows))
        series = list(dict.fromkeys((row.format, row.compiled) for row in self.rows))
        across = len({row.mode for row in self.rows})
        down, thickness = math.ceil(len(panels) / across), 0.8 / len(series)
        with plotting.figure(path, 3.5 * across, 0.6 + down * (0.75 + 0.16 * len(names) * len(series))) as figure:
            legend = {}
            for axes, panel in zip(figure.subplots(down, across, squeeze=False).flat, panels, strict=True):
                for row in self.rows:
                    if (row.shape, row.dtype, row.mode) == panel:
                        rank = series.index((row.format, row.compiled))
                        y = names.index(row.name) - 0.4 + thickness * (rank + 0.5)
                        bar = axes.barh(
                            y,
                            row.median_ms or 0,
                            thickness,
                            xerr=(row.iqr_ms or 0) / 2,
                            color=plotting.COLOURS[rank],
                            error_kw={"linewidth": 0.7},
                        )
                        axes.bar_label(bar, [row.error or milliseconds(row.median_ms or 0)], padding=2, fontsize=6)
                        legend[row.format.replace("_", " ") + (", compiled" if row.compiled else "")] = bar
                axes.set_yticks(range(len(names)), map(printable, names))
                axes.set(title=f"{' × '.join(map(str, panel[0]))}, {panel[1]}, {panel[2]}", xlabel="Median time (ms)")
                axes.margins(x=0.15)
                axes.invert_yaxis()
            figure.legend(legend.values(), legend, loc="outside upper center", ncols=2)
            figure.supxlabel(self.caption(), fontsize=6, color="0.4")
