"""Train a small 3-D U-Net, with CBAM on its residual branches and on its skip connections.

python examples/segment_3d.py      # needs MONAI

The volumes are generated: a ball to segment and a cube to ignore, in noise.
"""

import torch
from monai.losses import DiceCELoss
from monai.networks.nets import UNet

import attnzoo

SIDE = 16


def volumes(count):
    """Images and masks of N × 1 × D × H × W."""
    voxels = torch.stack(torch.meshgrid(*[torch.arange(SIDE)] * 3, indexing="ij"), -1)
    to_ball, to_cube = (voxels - torch.randint(4, SIDE - 4, (count, 1, 1, 1, 1, 3)) for _ in range(2))
    ball, cube = to_ball.float().norm(dim=-1) < 4, to_cube.abs().amax(-1) < 2
    return (ball | cube) + 0.3 * torch.randn(ball.shape), ball.float()


@torch.no_grad()
def dice(model, images, masks):
    found = model.eval()(images) > 0
    return (2 * (found * masks).sum() / (found.sum() + masks.sum())).item()


if __name__ == "__main__":
    torch.manual_seed(0)
    held_out = volumes(16)
    model = UNet(spatial_dims=3, in_channels=1, out_channels=1, channels=(8, 16, 32), strides=(2, 2), num_res_units=1)
    attnzoo.inject(model, "cbam", R=0.25)  # the blocks are 3-D because the sites are
    attnzoo.inject(model, "cbam", R=0.25, where="skip")
    print(f"{len(attnzoo.injected(model))} blocks. Dice before: {dice(model, *held_out):.2f}")

    optimiser, loss = torch.optim.AdamW(model.parameters(), lr=1e-2), DiceCELoss(sigmoid=True)
    for _ in range(100):
        images, masks = volumes(4)
        loss(model.train()(images), masks).backward()
        optimiser.step()
        optimiser.zero_grad()
    print(f"Dice after: {dice(model, *held_out):.2f}")
    with attnzoo.disabled(model):
        print(f"With the blocks switched off: {dice(model, *held_out):.2f}")
