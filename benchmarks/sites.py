"""Each block beside its peer, summed over the four shapes of ResNet-18's sites, in channels-last format.

python -m benchmarks.sites                 # every block
python -m benchmarks.sites rema-1.2 cbam
"""

import argparse

import attnzoo
from attnzoo.utils.tables import Column, Table
from benchmarks import blocks
from benchmarks.settings import COLUMNS, SETTINGS, keep_pages

SITES = [(64, 56, 56), (128, 28, 28), (256, 14, 14), (512, 7, 7)]
PAIRS = {
    "rema-1.2": blocks.pair("rema", R=1.2),
    "rema-1/8": blocks.pair("rema", R=1 / 8),
    "rsam": blocks.pair("rsam"),
    "rcam": blocks.pair("rcam"),
    **{name: pair for name, pair in blocks.PAIRS.items() if not name.startswith("rema")},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("blocks", nargs="*", default=list(PAIRS), help=f"any of: {' '.join(PAIRS)}")
    parser.add_argument("--seconds", type=float, default=0.15)
    parser.add_argument("--default-malloc", action="store_true")
    arguments = parser.parse_args()
    if not arguments.default_malloc:
        keep_pages()
    rows = []
    for name in arguments.blocks:
        rows.append({"block": name})
        for title, batch, mode, dtype in SETTINGS:
            timings = attnzoo.benchmark(
                PAIRS[name],
                [(batch, *site) for site in SITES],
                device="cpu",
                modes=mode,
                dtypes=dtype,
                formats="channels_last",
                seconds=arguments.seconds,
                rounds=3 if name.startswith("r") and batch > 1 else 10,
            )
            ours, peer = (sum(row.median_ms for row in timings if row.name == who) for who in ("ours", "peer"))
            rows[-1][title] = peer / ours
    print(Table([Column("block", "Block"), *COLUMNS], rows).render("markdown"), timings.caption(), sep="\n\n")


if __name__ == "__main__":
    main()
