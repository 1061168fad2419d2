"""Draw attention maps: spatial ones over the image, channel ones as a chart."""

from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from attnzoo.maps.recording import Maps
from attnzoo.utils import plotting, storage
from attnzoo.utils.tables import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_maps(maps: Maps, image: np.ndarray, path: storage.StrPath) -> None:
    """One row a block and one panel a gate, for the first sample. `image` is H × W × 3 in [0, 1]."""
    across = max(len(gates) for gates in maps.values())
    height = 2.0 * min(max(image.shape[0] / image.shape[1], 0.5), 1.5) + 0.1
    with plotting.figure(path, 2.5 * across, height * len(maps)) as figure:
        for row, (block, gates) in zip(figure.subfigures(len(maps), 1, squeeze=False).flat, maps.items(), strict=True):
            row.suptitle(printable(block.removesuffix(".attnzoo.block")), fontsize=8, fontweight="bold")
            panels = list(row.subplots(1, across, squeeze=False).flat)
            for axes, (name, gate) in zip(panels, gates.items(), strict=False):
                _draw(axes, printable(name), gate[0].float().cpu(), image)
            for axes in panels[len(gates) :]:
                axes.set_axis_off()


def _draw(axes: "Axes", name: str, gate: Tensor, image: np.ndarray) -> None:
    if gate.ndim != 3 and gate[0].numel() > 1:
        axes.plot(gate.mean(0).flatten().numpy(), color=plotting.COLOURS[0])
        axes.set(title=name, xlabel="Position", ylabel="Gate")
        return
    if gate[0].numel() == 1:
        values = gate.flatten().numpy()
        axes.bar(range(len(values)), values, width=0.8 if len(values) <= 64 else 1, color=plotting.COLOURS[0])
        axes.set(title=name, xlabel="Channel", ylabel="Gate", xlim=(-1, len(values)))
        return
    extent = (0, image.shape[1], image.shape[0], 0)
    axes.imshow(image.mean(2), cmap="gray", vmin=0, vmax=1, extent=extent)
    overlay = axes.imshow(gate.mean(0).numpy(), cmap="viridis", alpha=0.75, extent=extent, interpolation="bilinear")
    axes.figure.colorbar(overlay, cax=axes.inset_axes((1.03, 0, 0.04, 1))).ax.tick_params(labelsize=6)
    axes.set_title(name if len(gate) == 1 else f"{name} (channel mean)")
    axes.set_axis_off()
