"""REMA-SRNet × 4 beside the same network written from the equations, in its faster memory format.

python -m benchmarks.srnet
"""

import torch.nn.functional as F
from torch import nn

import attnzoo
from attnzoo import sr
from tests import literal


class LiteralSRNet(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, image):
        net = self.network
        x = shallow = net.head(image - 0.5)
        for block in net.body:
            x = x + literal.rema(block.attention, block.conv2(F.relu(block.conv1(x))))
        x = shallow + net.merge(x)
        for stage in net.stages:
            x = literal.resize(x, 2 * x.shape[2], 2 * x.shape[3])
            x = F.leaky_relu(stage.conv2(F.leaky_relu(stage.conv1(x), 0.2)), 0.2)
        return literal.resize(image, *x.shape[2:]) + net.to_rgb(F.leaky_relu(net.refine(x), 0.2))


if __name__ == "__main__":
    network = sr.create_model("rema_srnet", scale=4)
    subjects = {"ours": network, "literal": LiteralSRNet(network)}
    timings = attnzoo.benchmark(subjects, [(1, 3, 64, 64), (1, 3, 45, 83)], rounds=3)
    for ours in timings:
        if (ours.name, ours.format) == ("ours", "contiguous"):
            peer = min(r.median_ms for r in timings if (r.name, r.shape, r.mode) == ("literal", ours.shape, ours.mode))
            print(
                f"{ours.shape}, {ours.mode}: {ours.median_ms:.0f} against {peer:.0f} ms, {peer / ours.median_ms:.2f}×"
            )
    print(timings.caption())
