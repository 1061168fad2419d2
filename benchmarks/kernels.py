"""What each CPU kernel gains over the reference form of its operation. One that gains under 1.3× is not kept.

python -m benchmarks.kernels
"""

import copy

from torch import nn

import attnzoo
from attnzoo.blocks.layers import conv
from attnzoo.ops import gating
from attnzoo.ops.convolution import convolve
from attnzoo.ops.enlarged import convolve_enlarged
from attnzoo.utils.tables import Column, Table
from benchmarks.settings import keep_pages

MAP = (8, 64, 56, 56)


def two_gates(x, layer):
    gate = x.detach()
    return gating.scale(gating.gated(x, gate[:, :, :1, :1]), gate[:, :1])


def statistics(x, layer):
    return gating.mean_and_max(x, (2, 3))


CASES = {
    "Two gates": (two_gates, None, MAP, "channels_last"),
    "Mean and maximum": (statistics, None, MAP, "channels_last"),
    "3 × 3": (lambda x, layer: convolve(x, layer, relu=True), conv(64, 64, 3), MAP, "channels_last"),
    "Enlarged 3 × 3, scale 2": (lambda x, layer: convolve_enlarged(x, layer, 2), conv(64, 64, 3), MAP, "channels_last"),
    "7 × 7 to one channel": (convolve, conv(2, 1, 7), (8, 2, 56, 56), "contiguous"),
    "Depthwise 5 × 5": (convolve, conv(64, 64, 5, groups=64), MAP, "channels_last"),
    "Planar 1 × 1": (convolve, conv(64, 22, 1), MAP, "contiguous"),
}


class Call(nn.Module):
    def __init__(self, function, layer, backend):
        super().__init__()
        self.function, self.layer, self.backend = function, layer, backend

    def forward(self, x):
        with attnzoo.backend(self.backend):
            return self.function(x, self.layer)


if __name__ == "__main__":
    keep_pages()
    rows = []
    for name, (function, layer, shape, format) in CASES.items():
        subjects = {
            b: lambda channels, f=function, c=layer, b=b: Call(f, copy.deepcopy(c), b) for b in ("numba", "reference")
        }
        timings = attnzoo.benchmark(subjects, shape, device="cpu", formats=format, seconds=0.3)
        pairs = zip(timings.rows[::2], timings.rows[1::2], strict=True)
        rows.append({"kernel": name, **{ours.mode: plain.median_ms / ours.median_ms for ours, plain in pairs}})
    columns = [Column(mode, mode.capitalize(), "{:.1f}×".format) for mode in ("inference", "training")]
    print(Table([Column("kernel", "Kernel"), *columns], rows).render("markdown"), timings.caption(), sep="\n\n")
