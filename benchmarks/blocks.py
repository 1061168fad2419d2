"""Our blocks beside their peers in one run: timm's block of the same kind, else the literal equations.

python -m benchmarks.blocks                        # everything, on the best device
python -m benchmarks.blocks rema4 --compile        # REMA at scale 4, also under torch.compile
python -m benchmarks.blocks --save results.json --plot speedups.png
"""

import argparse
import functools
import statistics
from pathlib import Path

import timm.layers
from timm.models.ghostnet import GhostModule
from torch import nn

import attnzoo
from attnzoo.blocks import BUILT_IN
from attnzoo.utils import plotting
from attnzoo.utils.tables import Column, Table
from tests import literal

SHAPES = [(16, 64, 48, 48), (1, 64, 256, 256), (8, 256, 56, 56), (4, 40, 75, 101), (6, 144, 37, 29)]
SMALL = (1, 512, 7, 7)
MODES, FORMATS = ("inference", "training"), ("contiguous", "channels_last")


class Literal(nn.Module):
    def __init__(self, name, channels, **options):
        super().__init__()
        self.block = attnzoo.create(name, channels, **options)
        self.equations = getattr(literal, name)

    def forward(self, x):
        return self.equations(self.block, x)


def pair(name, peer=None, **options):
    def ours(channels):
        return attnzoo.create(name, channels, **options)

    return {"ours": ours, "peer": peer or (lambda channels: Literal(name, channels, **options))}


PAIRS = {
    **{f"rema{scale}": pair("rema", scale=scale) for scale in (2, 4, 8)},
    "cbam": pair("cbam", timm.layers.get_attn("cbam")),
    "csam": pair("csam"),
    "bam": pair("bam"),
    "ca": pair("ca", timm.layers.get_attn("coord")),
    "se": pair("se", timm.layers.SEModule),
    "ghost": pair("ghost"),
    "ghostnet": pair("ghost", lambda channels: GhostModule(channels, channels), kernels=(3,), norm=True),
}
MAIN = list(PAIRS)
PAIRS |= {name: pair(name) for name in BUILT_IN if name not in (*PAIRS, "rema", "rsam", "rcam")}


def measure(name, shapes, **settings):
    if name.startswith("rema"):
        shapes = [(1, *shape[1:]) if shape[1] == 256 else shape for shape in shapes]
    return attnzoo.benchmark(PAIRS[name], shapes, **settings)


def ratios(name, rows, mode, format, ours_compiled=False, peer_compiled=False, figure="median_ms"):
    """Peer over ours, by shape. REMA's peer gets whichever memory format is faster for it."""
    result = {}
    for ours in rows:
        if (ours.name, ours.mode, ours.format, ours.compiled) == ("ours", mode, format, ours_compiled):
            peers = [
                getattr(row, figure)
                for row in rows
                if (row.name, row.shape, row.mode, row.compiled) == ("peer", ours.shape, mode, peer_compiled)
                and (row.format == format or name.startswith("rema"))
                and not row.error
            ]
            if peers and not ours.error:
                result[ours.shape] = min(peers) / getattr(ours, figure)
    return result


def mean_over_large(by_shape):
    large = [ratio for shape, ratio in by_shape.items() if shape != SMALL]
    return statistics.geometric_mean(large) if large else None


def summarise(name, rows):
    for format in FORMATS:
        row = {"block": name, "format": format.replace("_", " ")}
        every = {}
        for mode in MODES:
            by_shape = ratios(name, rows, mode, format)
            every |= {(mode, shape): ratio for shape, ratio in by_shape.items()}
            row[mode] = mean_over_large(by_shape)
            row[f"{mode}_peer_compiled"] = mean_over_large(ratios(name, rows, mode, format, False, True))
            row[f"{mode}_both_compiled"] = mean_over_large(ratios(name, rows, mode, format, True, True))
        saved = mean_over_large(ratios(name, rows, "training", format, figure="saved_bytes"))
        mode, shape = min(every, key=every.get)
        worst_at = f"{'x'.join(map(str, shape))} {mode}"
        yield {**row, "saved": saved and 1 / saved, "worst": every[mode, shape], "worst_at": worst_at}


def plot(summary, caption, path):
    names = list(dict.fromkeys(row["block"] for row in summary))
    with plotting.figure(path, 7, 1.1 + 0.26 * len(names)) as figure:
        for axes, mode in zip(figure.subplots(1, 2, sharey=True, sharex=True), MODES, strict=True):
            for rank, format in enumerate(FORMATS):
                values = [row[mode] for row in summary[rank :: len(FORMATS)]]
                places = [index - 0.2 + 0.4 * rank for index in range(len(names))]
                style = {"color": plotting.COLOURS[rank], "label": format.replace("_", " ")}
                axes.barh(places, [value - 1 for value in values], 0.4, left=1, **style)
                for place, value in zip(places, values, strict=True):
                    axes.text(1.03 * max(value, 1), place, f"{value:.1f}×", va="center", fontsize=6)
            axes.axvline(1, color="black", linewidth=0.8)
            title = "Inference" if mode == "inference" else "Forward and backward"
            axes.set(xscale="log", title=title, xlabel="Times as fast as the peer (geometric mean)")
        axes.set(xlim=(0.8, 1.5 * max(row[mode] for row in summary for mode in MODES)), ylim=(len(names) - 0.5, -0.5))
        axes.set_yticks(range(len(names)), [name.replace("rema", "rema, scale ") for name in names])
        plotting.log_axis(axes.xaxis)
        axes.legend(loc="lower right")
        figure.supxlabel(caption, fontsize=6, color="0.4")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("blocks", nargs="*", default=MAIN, help=f"any of: {' '.join(PAIRS)}")
    parser.add_argument("--input", action="append", type=lambda text: tuple(map(int, text.split(","))))
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--device")
    parser.add_argument("--dtype", default="fp32")
    parser.add_argument("--seconds", type=float, default=0.6)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--save", type=Path, help="every measurement, as .json or .csv")
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    run = functools.partial(
        measure,
        shapes=arguments.input or [*SHAPES, SMALL],
        device=arguments.device,
        dtypes=arguments.dtype,
        compiled=(False, True) if arguments.compile else False,
        seconds=arguments.seconds,
        rounds=arguments.rounds,
    )
    summary, everything = [], []
    for name in arguments.blocks:
        timings = run(name)
        summary += summarise(name, timings.rows)
        for row in timings:
            row.name = f"{name} {row.name}"
        everything += timings.rows
    times = "{:.2f}×".format
    columns = [Column("block", "Block"), Column("format", "Format")]
    for mode in MODES:
        columns.append(Column(mode, mode.capitalize(), times))
        if arguments.compile:
            columns.append(Column(f"{mode}_peer_compiled", "peer compiled", times))
            columns.append(Column(f"{mode}_both_compiled", "both compiled", times))
    columns += (
        Column("saved", "Memory saved", "{:.2f}".format),
        Column("worst", "Worst", times),
        Column("worst_at", "at"),
    )
    print(Table(columns, summary).render("markdown"), timings.caption(), sep="\n\n")
    if arguments.save:
        attnzoo.Timings(everything, timings.machine).save(arguments.save)
    if arguments.plot:
        plot(summary, timings.caption(), arguments.plot)


if __name__ == "__main__":
    main()
