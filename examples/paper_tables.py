"""Rebuild the papers' size tables: REMA's 5 and 9, and GRAN's 3."""

import torch

import attnzoo
from attnzoo.sr import create_model

RATIOS = [0.5, 0.6, 0.7, 0.8, 0.9, 1.0, 1.1, 1.2, 1.3, 1.4, 1.5]
# In the REMA paper's "M", which is 2**20.
REMA_TABLE_5 = {
    40: [1.24, 1.42, 1.60, 1.80, 2.01, 2.23, 2.46, 2.71, 2.96, 3.23, 3.51],
    64: [3.17, 3.58, 4.02, 4.55, 5.05, 5.68, 6.23, 6.82, 7.52, 8.16, 8.96],
}
REMA_TABLE_9 = {(40, 2): 2.2, (64, 2): 5.61, (40, 8): 2.47, (64, 8): 6.29}  # × 4 is in table 5
# In millions.
GRAN_TABLE_3 = {
    "ab_1": ({"layer": "conv", "attention": "se"}, 22.89),
    "ab_2": ({"layer": "ghostnet", "attention": "se"}, 2.21),
    "ab_3": ({"layer": "ghostnet", "attention": "csam"}, 2.24),
    "ab_4": ({"layer": "ghostnet", "attention": "csam", "channel": False}, 2.07),
    "ab_5": ({"layer": "ghostnet", "attention": None}, 2.04),
}


def weightless(name, **options):
    with torch.device("meta"):
        return create_model(name, **options)


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())


def rema_sizes():
    """(channels, scale, R, the paper's size, ours)"""
    cases = [(c, 4, R, paper) for c, sizes in REMA_TABLE_5.items() for R, paper in zip(RATIOS, sizes, strict=True)]
    cases += [(channels, scale, 1.0, paper) for (channels, scale), paper in REMA_TABLE_9.items()]
    for channels, scale, R, paper in cases:
        yield channels, scale, R, paper, size(weightless("rema_srnet", scale=scale, channels=channels, R=R)) / 2**20


def gran_models():
    """(name, the paper's size, the network). The table needs 30 blocks a group, where the text says 20."""
    for name, (options, paper) in GRAN_TABLE_3.items():
        yield name, paper, weightless("gran", scale=2, blocks=30, **options)


if __name__ == "__main__":
    print("REMA-SRNet\nchannels  scale    R  paper   ours")
    for channels, scale, R, paper, ours in rema_sizes():
        print(f"{channels:8}  {scale:5}  {R:3}  {paper:5.2f}  {ours:5.2f}  {ours / paper - 1:+.1%}")
    print("\nGRAN\n      paper   ours  GMACs at 48 × 48")
    for name, paper, model in gran_models():
        print(
            f"{name}  {paper:5.2f}  {size(model) / 1e6:5.2f}  {attnzoo.profile(model, (1, 3, 48, 48)).macs / 1e9:5.2f}"
        )
