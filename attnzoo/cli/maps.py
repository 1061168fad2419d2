"""attnzoo maps"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from attnzoo.cli import common
from attnzoo.cli.common import note
from attnzoo.utils.tables import Column, Table

if TYPE_CHECKING:
    from torch import Tensor, nn

_LARGEST_SIDE = 512
_IMAGENET_SIZE = (224, 224)
_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_COLUMNS = [Column("block", "Block"), Column("gate", "Gate"), Column("shape", "Shape")]
_COLUMNS += [Column(key, key.capitalize(), "{:.3f}".format) for key in ("min", "mean", "max")]


def maps(
    model: common.Model,
    image: Annotated[Path, typer.Argument(metavar="IMAGE")],
    load: common.Load = None,
    save: Annotated[
        Path | None, typer.Option("--save", "--out", metavar="FILE", help="Default: IMAGE-maps.png, here.")
    ] = None,
    blocks: Annotated[int, typer.Option(min=1, help="Draw at most this many blocks, evenly spread.")] = 4,
    size: Annotated[
        str | None,
        typer.Option("--size", "--input", metavar="H,W", help="Resize the whole image to this. Also S, or N,C,H,W."),
    ] = None,
    block: common.Inject = None,
    targets: common.Targets = None,
    exclude: common.Exclude = None,
    where: common.Where = "branch",
    R: common.Ratio = None,
    options: common.BlockOptions = None,
    model_options: common.ModelOptions = None,
    format: common.OutputFormat = "table",
    as_json: common.Json = False,
) -> None:
    """Draw each block's gates for one image, and list their ranges.

    Example: attnzoo maps resnet18 photo.jpg --load tuned.safetensors --save maps.png
    """
    import numpy as np

    import attnzoo
    from attnzoo.cli.injection import maybe_inject, site_choice
    from attnzoo.cli.models import open_model
    from attnzoo.maps.plots import plot_maps
    from attnzoo.sr import images
    from attnzoo.utils import plotting

    layout, save = common.output_format(format, as_json), save or Path(f"{image.stem}-maps.png")
    plotting.check_output(save)
    shape = _image_shape(size)
    pixels = images.at_depth(images.read(image).samples(), np.uint8)
    if save.exists() and save.samefile(image):
        raise ValueError(f"{save} is the input and would be overwritten. Choose another name.")
    network = open_model(model, model_options, load=load, trained=True)
    shown, x = _prepare(network, pixels, shape)
    choice = site_choice(targets, exclude, where, None)
    choice["example_input"] = tuple(x.shape)
    maybe_inject(network, block, choice, ({"identity": False} if block else {}) | common.parse_options(options, R=R))
    if block or (load is None and not Path(model).is_file() and ":" not in model):
        note("warning: these blocks are untrained. Give a checkpoint, or --load a file from attnzoo.save.")
    try:
        found = attnzoo.attention_maps(network, x)
    except (RuntimeError, AssertionError) as error:  # timm asserts the sizes that a model was built for
        raise ValueError(
            f"{model} does not run on {tuple(x.shape)} ({error}). Give a size that it takes with --size."
        ) from error
    names = list(found)
    chosen = np.linspace(0, len(names) - 1, min(blocks, len(names))).round().astype(int)
    plot_maps({names[index]: found[names[index]] for index in chosen}, shown[0].permute(1, 2, 0).numpy(), save)
    rows = [
        {"block": path, "gate": name, "shape": "x".join(map(str, gate.shape))}
        | {"min": gate.min().item(), "mean": gate.mean().item(), "max": gate.max().item()}
        for path, gates in found.items()
        for name, gate in gates.items()
    ]
    print(Table(_COLUMNS, rows).render(layout))
    note(f"Drew {len(chosen)} of {len(names)} blocks in {save}.")


def _image_shape(text: str | None) -> tuple[int, ...]:
    """H and W, after the channels if those were given."""
    sizes = () if text is None else common.parse_shape(text, "--size")
    if len(sizes) > 4 or sizes[-3:-2] not in ((), (1,), (3,)):
        raise ValueError(f"--size takes H,W, one side, or N,C,H,W with 1 or 3 channels; got {text!r}.")
    return sizes * 2 if len(sizes) == 1 else sizes[-3:]


def _prepare(network: "nn.Module", pixels: object, shape: tuple[int, ...]) -> "tuple[Tensor, Tensor]":
    """The image as it is shown, and as the model gets it."""
    import torch
    from torchvision.transforms import functional

    from attnzoo.sr import Network
    from attnzoo.tracing.inputs import configured_sizes, input_channels

    shown = torch.tensor(pixels).permute(2, 0, 1).expand(3, -1, -1)[None] / 255
    if shape:
        shown = functional.resize(shown, list(shape[-2:]), antialias=True)
    elif isinstance(network, Network):
        shown = functional.center_crop(shown, [min(side, _LARGEST_SIDE) for side in shown.shape[2:]])
    else:
        size = next(configured_sizes(network, rank=2), _IMAGENET_SIZE)
        zoom = max(wanted / side for wanted, side in zip(size, shown.shape[2:], strict=True))
        covering = [round(side * zoom) for side in shown.shape[2:]]
        shown = functional.center_crop(functional.resize(shown, covering, antialias=True), list(size))
    if isinstance(network, Network):
        return shown, shown
    config = {**_IMAGENET, **getattr(network, "pretrained_cfg", {})}
    mean, std = (torch.tensor(config[name]).view(-1, 1, 1) for name in ("mean", "std"))
    if (shape[0] if len(shape) == 3 else input_channels(network)) != 1:
        return shown, (shown - mean) / std
    grey = functional.rgb_to_grayscale(shown)
    return grey.expand_as(shown), (grey - mean.mean()) / std.mean()
