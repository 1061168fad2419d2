"""Whole networks with our blocks, beside the same networks with the blocks pasted in.

python -m benchmarks.models
"""

import copy

import timm
import torch.nn.functional as F
from torch import nn

import attnzoo
from attnzoo import sr
from attnzoo.utils.tables import Column, Table
from benchmarks.blocks import Literal
from benchmarks.settings import COLUMNS, SETTINGS, keep_pages
from tests import literal
from tests.helpers import inject_random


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


def pasted(injected, peer):
    """The host of `injected`, with `peer(block)` written in where each block is."""
    model = attnzoo.eject(copy.deepcopy(injected))
    for path, block in attnzoo.injected(injected).items():
        carrier = path.removesuffix(".attnzoo.block")
        model.set_submodule(carrier, nn.Sequential(model.get_submodule(carrier), peer(block)))
    return model


def resnet18_with_rema():
    ours = inject_random(timm.create_model("resnet18"), "rema", R=1.2)
    return {"ours": ours, "peer": pasted(ours, lambda block: Literal("rema", block.channels, R=1.2))}


def resnet50_with_cbam():
    ours = inject_random(timm.create_model("resnet50"), "cbam")
    return {"ours": ours, "peer": pasted(ours, lambda block: timm.layers.get_attn("cbam")(block.channels))}


def rema_srnet():
    ours = sr.create_model("rema_srnet", scale=4)
    return {"ours": ours, "peer": LiteralSRNet(ours)}


MODELS = {
    "ResNet-18 with REMA, R = 1.2": (resnet18_with_rema, 224),
    "ResNet-50 with CBAM": (resnet50_with_cbam, 224),
    "REMA-SRNet × 4": (rema_srnet, 32),
}


def main():
    keep_pages()
    rows = {}
    for name, (build, side) in MODELS.items():
        subjects = build()
        for title, batch, mode, dtype in SETTINGS:
            timings = attnzoo.benchmark(
                subjects, (batch, 3, side, side), device="cpu", modes=mode, dtypes=dtype, rounds=3
            )
            for ours, peer in zip(timings.rows[::2], timings.rows[1::2], strict=True):
                row = rows.setdefault((name, ours.format), {"model": name, "format": ours.format.replace("_", " ")})
                row[title] = peer.median_ms / ours.median_ms
    columns = [Column("model", "Model"), Column("format", "Format"), *COLUMNS]
    print(Table(columns, list(rows.values())).render("markdown"), timings.caption(), sep="\n\n")


if __name__ == "__main__":
    main()
