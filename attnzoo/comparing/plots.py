"""A comparison's costs as bars, or its scores against its costs."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from attnzoo.profiling.report import milliseconds
from attnzoo.utils import plotting, storage
from attnzoo.utils.tables import count, mebibytes, printable

if TYPE_CHECKING:
    from attnzoo.comparing.comparison import Comparison, Result

_PANELS: list[tuple[str, str, Callable[[float], str]]] = [
    ("added_params", "Added parameters", count),
    ("added_macs", "Added MACs", count),
    ("median_ms", "Time (ms)", milliseconds),
    ("peak_bytes", "Peak memory (MiB)", mebibytes),
]
_MARKERS = "osD^v<>P"


def _cost(row: "Result", key: str, baseline: "Result") -> float:
    """A machine's speed drifts from one candidate to the next, so only the time that each adds can be compared."""
    if key == "median_ms":
        return (baseline.costs.median_ms or 0) + (row.costs.added_ms or 0)
    return getattr(row.costs, key) or 0


def plot_costs(comparison: "Comparison", path: storage.StrPath) -> None:
    rows = [row for row in comparison if row.costs.params is not None]
    panels = _PANELS if rows[0].costs.median_ms else _PANELS[:2]
    with plotting.figure(path, 7, 0.85 + 0.24 * len(rows)) as figure:
        grid = figure.subplots(1, len(panels), sharey=True)
        colours = [plotting.COLOURS[-1 if row.is_baseline else 0] for row in rows]
        for axes, (key, title, show) in zip(grid, panels, strict=True):
            values = [_cost(row, key, rows[0]) for row in rows]
            spread = [(row.costs.iqr_ms or 0) / 2 for row in rows] if key == "median_ms" else None
            bars = axes.barh(range(len(rows)), values, 0.7, xerr=spread, color=colours, error_kw={"linewidth": 0.7})
            axes.bar_label(bars, list(map(show, values)), padding=2, fontsize=6)
            axes.set(title=title, xticks=[], xlim=(0, 1.45 * max(values) or 1))
            axes.spines["bottom"].set_visible(False)
        grid[0].set_yticks(range(len(rows)), [printable(row.name) for row in rows])
        grid[0].invert_yaxis()
        figure.supxlabel(comparison.caption(), fontsize=6, color="0.4")


def plot_scores(comparison: "Comparison", path: storage.StrPath) -> None:
    """Each mean against three costs. A bar that clears the strongest baseline's line marks a winner."""
    baseline, metric = comparison.baseline, comparison.metric
    assert baseline and baseline.score is not None and metric
    rows = [row for row in comparison if row.scores]
    panels = [("params", "Parameters"), ("macs", "MACs"), ("median_ms", "Time (ms)")]
    panels = panels if baseline.costs.median_ms else panels[:2]
    with plotting.figure(path, 8, max(3.2, 0.9 + 0.19 * len(rows))) as figure:
        grid = figure.subplots(1, len(panels), sharey=True)
        for axes, (key, title) in zip(grid, panels, strict=True):
            axes.axhline(baseline.score, color=plotting.COLOURS[-1], linewidth=0.7, linestyle="--")
            marks = []
            for index, row in enumerate(rows):
                cost, colour = _cost(row, key, baseline), plotting.COLOURS[-1 if row.is_baseline else index % 6]
                marker = _MARKERS[(index if row.is_baseline else index // 6) % len(_MARKERS)]
                fill = "none" if row.is_baseline else colour
                marks += axes.plot(cost, row.score, marker, color=colour, markerfacecolor=fill, markersize=5)
                if row.interval:
                    axes.vlines(cost, *(baseline.score + end for end in row.interval), color=colour, linewidth=1)
            axes.set_xlabel(title)
            axes.locator_params("x", nbins=3)
            axes.margins(x=0.1)
            if key != "median_ms":
                axes.xaxis.set_major_formatter(lambda value, _: count(value))
        grid[0].set_ylabel(metric.heading + ("" if metric.higher_is_better else " (lower is better)"))
        grid[-1].legend(marks, [printable(row.name) for row in rows], loc="center left", bbox_to_anchor=(1, 0.5))
        figure.suptitle(printable(comparison.summary()), fontsize=8, wrap=True)
        figure.supxlabel(comparison.caption(), fontsize=6, color="0.4")
