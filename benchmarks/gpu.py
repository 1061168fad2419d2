"""The CUDA tests, then blocks and whole models against eager and compiled peers, then the table in docs/gpu.md.

Needs torch, timm, pytest, hypothesis, psutil and rich; not fvcore. Each part is stopped before eight minutes, and
keeps what it has measured. Run it again to go on.

python -m benchmarks.gpu                             # every part, in order
python -m benchmarks.gpu gates table --out FOLDER    # some of them
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import torch

import attnzoo
from attnzoo.utils import storage
from attnzoo.utils.tables import Column, Table
from benchmarks import blocks, models
from benchmarks.sites import SITES

PAGE = Path(__file__).parent.parent / "docs/gpu.md"
START, END = "<!-- python -m benchmarks.gpu -->\n", "<!-- end -->\n"
SECONDS_A_PART = 460
MODES = ("inference", "training")

TESTS = {"tests": ["tests/test_cuda.py"], "kernels": ["tests/backends/triton", "-m", "cuda"]}
# Compiling the peers takes most of the time.
TIMED = {
    "gates": ["se", "cbam", "ca"],
    "more-gates": ["bam", "csam"],
    "rema": ["rema2"],
    "rema4": ["rema4"],
    **{f"model{number}": [name] for number, name in enumerate(models.MODELS, 1)},
}


def measure(name, mode, device, batch, seconds):
    """Milliseconds, summed over the shapes, for ours and for the peer, eager and compiled."""
    if name in models.MODELS:
        build, side = models.MODELS[name]
        subjects, shapes = build(), [(batch, 3, side, side)]
    else:
        subjects, shapes = blocks.PAIRS[name], [(batch, *site) for site in SITES]
    settings = {"modes": mode, "dtypes": "bf16-mixed", "formats": "channels_last", "seconds": seconds}
    eager = attnzoo.benchmark(subjects, shapes, device=device, **settings)
    compiled = attnzoo.benchmark({"compiled": subjects["peer"]}, shapes, device=device, compiled=True, **settings)
    rows = [*eager, *compiled]
    times = {who: [row.median_ms for row in rows if row.name == who] for who in ("ours", "peer", "compiled")}
    return {
        **{who: None if None in values else sum(values) for who, values in times.items()},
        "backend": ", ".join(sorted({row.backend or "" for row in rows if row.name == "ours"})),
        "caption": eager.caption(),
        "rows": eager.to_dict()["results"] + compiled.to_dict()["results"],
    }


def time_part(part, folder, device="cuda", batch=64, seconds=0.3):
    path = folder / f"{part}.json"
    results = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    for name in TIMED[part]:
        for mode in MODES:
            if mode not in results.setdefault(name, {}):
                results[name][mode] = measure(name, mode, device, batch, seconds)
                storage.write_text(path, json.dumps(results, indent=1))


def write_table(folder, page=PAGE):
    rows, captions = [], set()
    for path in filter(Path.exists, (folder / f"{part}.json" for part in TIMED)):
        for name, modes in json.loads(path.read_text(encoding="utf-8")).items():
            for mode, result in modes.items():
                gains = {
                    peer: result[peer] and result["ours"] and result[peer] / result["ours"]
                    for peer in ("peer", "compiled")
                }
                rows.append({"name": name, "mode": mode, "backend": result["backend"], "ours": result["ours"], **gains})
                captions.add(result["caption"])
    if not rows:
        sys.exit(f"{folder} has no measurements yet. Run the other parts first.")
    times = "{:.2f}×".format
    columns = [Column("name", "Subject"), Column("mode", "Mode"), Column("backend", "Back end")]
    columns += [
        Column("ours", "Ours, ms", "{:.2f}".format),
        Column("peer", "Against eager", times),
        Column("compiled", "Against compiled", times),
    ]
    before, rest = page.read_text(encoding="utf-8").split(START)
    table = f"{Table(columns, rows).render('markdown')}\n\nOn {'; '.join(sorted(captions))}.\n"
    storage.write_text(page, before + START + table + END + rest.split(END)[1])


def run_apart(*command):
    try:
        return subprocess.run([sys.executable, "-m", *command], timeout=SECONDS_A_PART).returncode
    except subprocess.TimeoutExpired:
        print("This part ran out of time. Run it again to go on.", file=sys.stderr)
        return 1


def main():
    parts = [*TESTS, *TIMED, "table"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=parts, help=f"any of: {' '.join(parts)}")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"))
    parser.add_argument("--in-this-process", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"unknown parts: {' '.join(unknown)}")
    if arguments.parts != ["table"] and not torch.cuda.is_available():
        sys.exit(
            "There is no CUDA device. `python -m benchmarks.traffic` models one, and `benchmarks.sites` times the CPU."
        )
    arguments.out.mkdir(parents=True, exist_ok=True)
    failed = []
    for part in arguments.parts:
        if part == "table":
            write_table(arguments.out)
        elif arguments.in_this_process:
            time_part(part, arguments.out)
        elif run_apart(
            *(
                ["pytest", "-q", *TESTS[part]]
                if part in TESTS
                else ["benchmarks.gpu", part, "--out", arguments.out, "--in-this-process"]
            )
        ):
            failed.append(part)
    sys.exit(f"These parts did not finish cleanly: {' '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
