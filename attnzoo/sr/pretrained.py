"""Other people's networks, with the interface of ours."""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attnzoo.integrations import spandrel
from attnzoo.sr.models import Network

if TYPE_CHECKING:
    from spandrel import ImageModelDescriptor


class Pretrained(Network):
    """A network that spandrel opened, as `model`. It takes RGB of any size, and can be trained and exported."""

    def __init__(self, descriptor: "ImageModelDescriptor[nn.Module]") -> None:
        nn.Module.__init__(self)  # its scale need not be one of ours
        channels = (descriptor.input_channels, descriptor.output_channels)
        if channels not in ((1, 1), (3, 3), (4, 4)):
            raise ValueError(
                f"This {descriptor.architecture.name} turns {channels[0]} channels into {channels[1]}. "
                "Give a network that keeps grey, RGB or RGBA as it is."
            )
        self.model, self.scale, self.channels = descriptor.model, descriptor.scale, channels[0]
        self.config = {"architecture": descriptor.architecture.id, "scale": self.scale}
        self.supports_half = descriptor.supports_half
        self.sizes, self._call = descriptor.size_requirements, spandrel.caller(descriptor)
        self.training = self.model.training

    def forward(self, image: Tensor) -> Tensor:
        height, width = image.shape[2:]
        x = self._padded(image).clone(memory_format=torch.contiguous_format)  # some networks change their input
        if self.channels == 1:  # each colour goes through alone
            y = self._call(self.model, x.flatten(0, 1)[:, None])[:, 0].unflatten(0, (-1, 3))
        elif self.channels == 4:
            y = self._call(self.model, F.pad(x, (0, 0, 0, 0, 0, 1), value=1))[:, :3]
        else:
            y = self._call(self.model, x)
        return y if self.sizes.none else y[:, :, : height * self.scale, : width * self.scale]

    def _padded(self, image: Tensor) -> Tensor:
        """As spandrel pads, but with no branch on the size, so that an exported graph takes any."""
        if self.sizes.none:
            return image
        sides, step = (image.shape[3], image.shape[2]), self.sizes.multiple_of
        wanted = [(max(side, self.sizes.minimum) + step - 1) // step * step for side in sides]
        if self.sizes.square:
            wanted = [max(wanted[0], wanted[1])] * 2
        missing = [goal - side for goal, side in zip(wanted, sides, strict=True)]
        mirrored = [min(gap, side - 1) for gap, side in zip(missing, sides, strict=True)]
        image = F.pad(image, (0, mirrored[0], 0, mirrored[1]), "reflect")
        return F.pad(image, (0, missing[0] - mirrored[0], 0, missing[1] - mirrored[1]), "replicate")
