"""Swap convolutions for Ghost modules."""

from collections.abc import Sequence

from attnzoo.blocks import Block, Ghost
from attnzoo.injection.attachment import CHILD, attachments
from attnzoo.injection.inject import ModelT
from attnzoo.injection.install import refuse_distributed
from attnzoo.injection.paths import within
from attnzoo.injection.selection import Selector, select
from attnzoo.ops.safety import CONVOLUTIONS, Conv
from attnzoo.tracing.shadow import unwrap

# Fewer channels than this are an image, not features: a stem's input or a network's output.
_FEWEST_CHANNELS = 8


def ghostify(
    model: ModelT,
    *,
    targets: Selector | None = None,
    exclude: Selector | None = None,
    kernels: Sequence[int] = (3, 5),
    norm: bool = False,
) -> ModelT:
    """Replace eligible convolutions with new Ghost modules, in place, and return the model.

    This DISCARDS those convolutions' weights: it is for training from scratch. Eligible are plain
    `nn.Conv1d`, `nn.Conv2d` and `nn.Conv3d` layers with an odd kernel larger than 1, no groups or
    dilation, one stride, padding that keeps the size, and at least 8 channels in and out. `targets`
    and `exclude` are as in `inject`.
    """
    host = unwrap(model)
    refuse_distributed(model, "ghostify")
    roots = {""} if targets is None else set(select(host, targets, "targets"))
    excluded = set(select(host, exclude, "exclude"))
    excluded |= {path for path, module in host.named_modules() if isinstance(module, Block)}
    excluded |= {f"{path}.{CHILD}".lstrip(".") for path, _, _ in attachments(host)}
    ghosts = {
        layer: Ghost(
            layer.in_channels,
            out_channels=layer.out_channels,
            kernels=kernels,
            stride=layer.stride[0],
            norm=norm,
            spatial_dims=len(layer.kernel_size),
            device=layer.weight.device,
            dtype=layer.weight.dtype,
        ).train(layer.training)
        for path, layer in host.named_modules()
        if path and isinstance(layer, Conv) and _is_eligible(layer) and within(path, roots)
        if not within(path, excluded)
    }
    if not ghosts:
        raise ValueError(
            f"No convolution{'' if targets is None else ' in targets'} of {type(host).__name__} can become a Ghost. "
            "That takes an nn.Conv1d, nn.Conv2d or nn.Conv3d with an odd kernel larger than 1, no groups or dilation, "
            f"one stride, padding that keeps the size, and at least {_FEWEST_CHANNELS} channels in and out."
        )
    for path, layer in list(host.named_modules(remove_duplicate=False)):
        if layer in ghosts:
            host.set_submodule(path, ghosts[layer])
    return model


def _is_eligible(layer: Conv) -> bool:
    same = tuple(size // 2 for size in layer.kernel_size)
    return (
        type(layer) in CONVOLUTIONS
        and all(size % 2 for size in layer.kernel_size)
        and max(layer.kernel_size) > 1
        and layer.padding in (same, "same")
        and layer.groups == 1
        and max(layer.dilation) == 1
        and len(set(layer.stride)) == 1
        and min(layer.in_channels, layer.out_channels) >= _FEWEST_CHANNELS
    )
