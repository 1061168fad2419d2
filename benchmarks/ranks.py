"""The main blocks on signals and volumes, beside their literal equations and MONAI's SE.

python -m benchmarks.ranks                 # under 3 minutes once the kernels are compiled
python -m benchmarks.ranks cbam --input 1,32,64,64,64
"""

import argparse
import importlib.util

import attnzoo
from attnzoo.utils.tables import Column, Table
from benchmarks.blocks import FORMATS, MODES, Literal
from benchmarks.settings import keep_pages

BLOCKS = ["rema", "cbam", "csam", "bam", "ca", "se", "ghost"]
SHAPES = [(1, 64, 128), (16, 64, 1024), (1, 64, 6, 6, 6), (2, 32, 32, 32, 32)]
REMA_SHAPES = [(1, 64, 128), (4, 64, 1024), (1, 64, 6, 6, 6), (1, 32, 24, 24, 24)]


def monai_blocks():
    if importlib.util.find_spec("monai") is None:
        return {}
    from monai.networks import blocks

    return {"se": lambda channels, spatial_dims: blocks.ChannelSELayer(spatial_dims, channels, r=16)}


def measure(name, shapes, peer, **settings):
    subjects = {
        "ours": name,
        "literal": lambda channels, spatial_dims: Literal(name, channels, spatial_dims=spatial_dims),
        **({"monai": peer} if peer else {}),
    }
    return attnzoo.benchmark(subjects, shapes, **settings)


def summarise(name, shapes, timings):
    times = {(row.name, row.shape, row.mode, row.format): row.median_ms for row in timings if not row.error}
    for shape in shapes:
        for format in FORMATS:
            row = {"block": name, "shape": " × ".join(map(str, shape)), "format": format.replace("_", " ")}
            for mode in MODES:
                ours = row[mode] = times.get(("ours", shape, mode, format))
                for peer in "literal", "monai":
                    # As in the other tables, REMA's peer gets whichever format is faster for it.
                    theirs = [times.get((peer, shape, mode, own)) for own in (FORMATS if name == "rema" else [format])]
                    row[f"{mode}_{peer}"] = min(theirs) / ours if ours and all(theirs) else None
            yield row


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("blocks", nargs="*", default=BLOCKS, help="any of `attnzoo list`")
    parser.add_argument("--input", action="append", type=lambda text: tuple(map(int, text.split(","))))
    parser.add_argument("--device")
    parser.add_argument("--seconds", type=float, default=0.15)
    parser.add_argument("--default-malloc", action="store_true")
    arguments = parser.parse_args()
    if not arguments.default_malloc:
        keep_pages()
    peers, rows = monai_blocks(), []
    for name in arguments.blocks:
        shapes = arguments.input or (REMA_SHAPES if name in ("rema", "rsam", "rcam") else SHAPES)
        timings = measure(name, shapes, peers.get(name), device=arguments.device, seconds=arguments.seconds, rounds=3)
        rows += summarise(name, shapes, timings)
    columns = [Column("block", "Block"), Column("shape", "Input"), Column("format", "Format")]
    for mode in MODES:
        columns.append(Column(mode, f"{mode.capitalize()} (ms)", "{:.3g}".format))
        columns.append(Column(f"{mode}_literal", "vs literal", "{:.2f}×".format))
        columns.append(Column(f"{mode}_monai", "vs MONAI", "{:.2f}×".format))
    print(Table(columns, rows).render("markdown"), timings.caption(), sep="\n\n")


if __name__ == "__main__":
    main()
