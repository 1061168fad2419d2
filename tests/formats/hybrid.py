"""The host of hybrid_state_dict-v1.pt: a convolutional stage, then one on tokens."""

import torch
from torch import nn


class Hybrid(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.conv, self.mlp = nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1), nn.Linear(4, 4)

    def forward(self, x):
        x = self.stem(x)
        tokens = (x + self.conv(x)).flatten(2).mT
        return tokens + self.mlp(tokens)


class Placements(Hybrid):
    """The host of placements-v2.safetensors, which has a skip connection too."""

    def __init__(self):
        super().__init__()
        self.down, self.up, self.head = nn.Conv2d(4, 4, 2, 2), nn.ConvTranspose2d(4, 4, 2, 2), nn.Conv2d(8, 3, 1)

    def forward(self, x):
        x = self.stem(x)
        return super().forward(self.head(torch.cat([x, self.up(self.down(x))], 1)))
