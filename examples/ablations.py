"""Every ablation in the REMA paper's tables 2 to 8 and the GRAN paper's table 3, ready to train.

python examples/ablations.py                                   # list them
python examples/ablations.py rema6-inception-x4 DIV2K_train_HR   # train one with its paper's recipe
attnzoo --import examples/ablations.py eval runs/rema6-inception-x4/best.safetensors --data Set5 --protocol rgb
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

import attnzoo
from attnzoo import sr


def resize(x, size):
    return F.interpolate(x, size=tuple(size), mode="bilinear", align_corners=False)


class SplitREMA(nn.Module):
    """Table 6's REMA, whose paths share the input's width between them: RSAM at R = 1/3, RCAM at R = 1/2."""

    def __init__(self, channels, scale=2):
        super().__init__()
        self.rsam = attnzoo.RSAM(channels, R=1 / 3, scale=scale)
        self.rcam = attnzoo.RCAM(channels, R=1 / 2)

    def forward(self, x):
        return self.rsam(x) + self.rcam(x)


attnzoo.register("rema_resnext_ms")(SplitREMA)


@attnzoo.register("rema_resnext")
class ResNeXtREMA(SplitREMA):
    """No path is rescaled."""

    def __init__(self, channels):
        super().__init__(channels, scale=1)

    def forward(self, x):
        rcam = self.rcam
        lost = rcam.restore(rcam.main(x) - rcam.sub(x)).mean((2, 3), keepdim=True)
        return self.rsam(x) + x * rcam.channel_gate(rcam.mlp(lost))


@attnzoo.register("rema_inception")
class InceptionREMA(SplitREMA):
    """The paths are concatenated, not summed."""

    def __init__(self, channels, scale=2):
        super().__init__(channels, scale)
        self.rsam.restore = nn.Conv2d(3 * self.rsam.restore.in_channels, channels, 1)
        self.rcam.restore = nn.Conv2d(2 * self.rcam.restore.in_channels, channels, 1)

    def forward(self, x):
        rsam, rcam, (height, width) = self.rsam, self.rcam, x.shape[2:]

        def shrunk(factor):
            return resize(x, ((height + factor - 1) // factor, (width + factor - 1) // factor))

        def gated(path, y, window=1):
            features = path.conv(y).relu()
            mean, peak = F.avg_pool2d(features.mean(1, True), window), F.max_pool2d(features.amax(1, True), window)
            statistics = F.interpolate(torch.cat([mean, peak], 1), size=(height, width))
            return path.attention(statistics) * resize(features, (height, width))

        enlarged = resize(x, (rsam.scale * height, rsam.scale * width))
        paths = [gated(rsam.main, x), gated(rsam.up, enlarged, rsam.scale), gated(rsam.down, shrunk(rsam.scale))]
        both = torch.cat([rcam.main(x), resize(rcam.sub(shrunk(2)), (height, width))], 1)
        gate = rcam.channel_gate(rcam.mlp(rcam.restore(both).mean((2, 3), keepdim=True)))
        return rsam.restore(torch.cat(paths, 1)) + x * gate


def define():
    """name -> (network, options). The scale is 4 unless a table varies it."""
    gates = ("cbam", "se", "ca", "bam")
    for channels in (40, 64):
        variants = {f"rema2-{block}": {"attention": block} for block in ("none", "rcam", "rsam", "rema")}
        variants |= {f"rema2-{order}": {"order": order} for order in ("rsam_rcam", "rcam_rsam")}
        variants |= {f"rema3-{block}": {"attention": block, "R": 1.0} for block in gates}
        variants |= {f"rema4-{block}_wide": {"attention": block, "R": 3.0} for block in gates}
        variants |= {f"rema5-R{tenths / 10}": {"R": tenths / 10} for tenths in range(5, 16)}
        for scale in (4, 8):
            variants[f"rema7-with-x{scale}"] = {"scale": scale, "tail_attention": True}
            variants[f"rema7-without-x{scale}"] = {"scale": scale, "tail_attention": False}
        for name, options in variants.items():
            yield f"{name}-c{channels}", ("rema_srnet", {"channels": channels, **options})
    for scale in (2, 4, 8):
        for block in ("rema_inception", "rema_resnext_ms", "rema_resnext", "rema"):
            yield f"rema6-{block.removeprefix('rema_')}-x{scale}", ("rema_srnet", {"scale": scale, "attention": block})
    for block in (*gates, "rema"):
        yield f"rema8-{block}", ("unet_sr", {"attention": block, "R": 1.0})
    layers = [("conv", "se"), ("ghostnet", "se"), ("ghostnet", "csam"), ("ghostnet", "csam"), ("ghostnet", None)]
    for number, (layer, block) in enumerate(layers, 1):
        spatial_only = {"channel": False} if number == 4 else {}
        yield (
            f"gran3-ab_{number}",
            ("gran", {"scale": 2, "blocks": 30, "layer": layer, "attention": block, **spatial_only}),
        )


ABLATIONS = dict(define())

if __name__ == "__main__":
    if len(sys.argv) == 3 and sys.argv[1] in ABLATIONS:
        network, options = ABLATIONS[sys.argv[1]]
        print(sr.train(network, sys.argv[2], f"runs/{sys.argv[1]}", model_options=options, resume=True))
    elif len(sys.argv) == 1:
        for name, (network, options) in ABLATIONS.items():
            print(f"{name:24} {network} {options}")
    else:
        sys.exit("Give the name of an ablation and a folder of images, or nothing to list the names.")
