"""What each of several blocks adds to one model."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from attnzoo import plotting, registry, storage
from attnzoo.blocks.base import positive_number
from attnzoo.profiling.benchmark import benchmark
from attnzoo.profiling.count import profile
from attnzoo.profiling.report import Report, milliseconds
from attnzoo.progress import track
from attnzoo.tables import Column, Table, count, mebibytes, printable

_COLUMNS = [
    Column("name", "Block"),
    Column("added_params", "Added params", count),
    Column("added_macs", "Added MACs", count),
    Column("uncounted", "Not counted"),
    Column("median_ms", "Median ms", milliseconds),
    Column("iqr_ms", "IQR", milliseconds),
    Column("added_ms", "Added ms", milliseconds),
    Column("peak_bytes", "Peak MiB", mebibytes),
    Column("psnr", "PSNR", "{:.2f}".format),
    Column("psnr_sd", "SD", "{:.2f}".format),
    Column("verdict", "Against the highest mean"),
    Column("error", "Error"),
]


@dataclass(frozen=True)
class Candidate:
    block: str | None
    """None for the model without attention."""
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.block} R={self.options['R']:.3g}" if self.options else self.block or "none"


def candidates(blocks: Sequence[str], ratios: Sequence[float]) -> list[Candidate]:
    """The baseline, then each block: once for each ratio if it has one."""
    elastic = {block: "R" in registry.options_of(block) for block in blocks if block != "none"}
    if not elastic:
        raise ValueError("There is nothing to compare. Name some blocks, such as se,cbam.")
    if ratios and not any(elastic.values()):
        raise ValueError(f"None of {', '.join(elastic)} has an elastic ratio. Leave R out.")
    choices = [{"R": positive_number("R", ratio)} for ratio in dict.fromkeys(ratios)] or [{}]
    return [Candidate(None), *(Candidate(b, options) for b in elastic for options in (choices if elastic[b] else [{}]))]


def compare(
    build: Callable[[Candidate, bool], Any],
    chosen: Sequence[Candidate],
    shape: Any,
    device: str | None,
    mode: str,
    seconds: float,
) -> "Comparison":
    """Count and time `build(candidate, weightless)`. Each is timed beside the baseline, which comes first.

    A candidate that the model cannot take, or that does not fit in memory, is marked, and the rest go on.
    """

    def counted(candidate: Candidate) -> Any:
        return profile(build(candidate, True), *([shape] if shape else []))

    base, baseline = counted(chosen[0]), build(chosen[0], False)
    shape = shape or base.input_shapes[0]
    rows, machine = [], {}
    for candidate in track(chosen, "Comparing"):
        row: dict[str, Any] = {"name": candidate.name, "block": candidate.block, "R": candidate.options.get("R")}
        rows.append(row)
        with _marking(row) if candidate.block else contextlib.nullcontext():
            cost = counted(candidate)
            row |= cost.figures() | {"added_params": cost.params - base.params, "added_macs": cost.macs - base.macs}
            row["uncounted"] = ", ".join(cost.uncounted)
            subjects = {"none": baseline} | ({"block": build(candidate, False)} if candidate.block else {})
            timings = benchmark(
                subjects, shape, device=device, modes=mode, formats="contiguous", seconds=seconds, progress=False
            )
            machine, before, after = timings.machine, timings.rows[0], timings.rows[-1]
            row |= {key: getattr(after, key) for key in ("median_ms", "iqr_ms", "peak_bytes", "error")}
            if after.median_ms and before.median_ms:
                row["added_ms"] = after.median_ms - before.median_ms
    if all("params" not in row for row in rows[1:]):
        raise ValueError(rows[1]["error"])
    return Comparison(list(chosen), rows, {**machine, "input": "x".join(map(str, shape)), "mode": mode})


@contextlib.contextmanager
def _marking(row: dict[str, Any]) -> Any:
    try:
        yield
    except (ValueError, MemoryError) as error:
        row["error"] = str(error)


@dataclass
class Comparison(Report):
    candidates: list[Candidate]
    rows: list[dict[str, Any]]
    machine: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        return {"machine": self.machine, "results": self.rows}

    def caption(self) -> str:
        return (
            f"{self.machine['mode'].capitalize()} on {self.machine['input'].replace('x', ' × ')}. {super().caption()}"
        )

    def _table(self) -> Table:
        return Table(_COLUMNS, self.rows)

    def _plot(self, path: storage.StrPath) -> None:
        rows = [row for row in self.rows if row.get("median_ms")]
        panels: list[tuple[str, str, Any]] = [
            ("added_params", "Added parameters", count),
            ("added_macs", "Added MACs", count),
            ("median_ms", "Median time (ms)", milliseconds),
            ("peak_bytes", "Peak memory (MiB)", mebibytes),
        ]
        trained = any("psnr" in row for row in rows)
        with plotting.figure(path, 7 + 1.8 * trained, 0.85 + 0.24 * len(rows)) as figure:
            grid = figure.subplots(1, len(panels) + trained, sharey=True)
            colours = [plotting.COLOURS[0 if row["block"] else -1] for row in rows]
            for axes, (key, title, show) in zip(grid, panels, strict=False):
                values = [row[key] or 0 for row in rows]
                spread = [row["iqr_ms"] / 2 for row in rows] if key == "median_ms" else None
                bars = axes.barh(range(len(rows)), values, 0.7, xerr=spread, color=colours, error_kw={"linewidth": 0.7})
                axes.bar_label(bars, list(map(show, values)), padding=2, fontsize=6)
                axes.set(title=title, xticks=[], xlim=(0, 1.45 * max(values) or 1))
                axes.spines["bottom"].set_visible(False)
            for place, row in enumerate(rows):
                if "psnr" in row:
                    grid[-1].plot(row["psnr_by_seed"], [place] * len(row["psnr_by_seed"]), "|", color="0.5")
                    grid[-1].errorbar(
                        row["psnr"], place, xerr=row["psnr_sd"], fmt="o", markersize=3, color=colours[place]
                    )
                    grid[-1].set_title("PSNR (dB): mean, SD, seeds")
            grid[0].set_yticks(range(len(rows)), [printable(row["name"]) for row in rows])
            grid[0].invert_yaxis()
            figure.supxlabel(self.caption(), fontsize=6, color="0.4")
