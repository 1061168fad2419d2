"""See what the blocks attend to."""

import contextlib
import functools

import torch
from torch import Tensor, nn

from attnzoo.blocks import Block
from attnzoo.blocks.layers import Reported
from attnzoo.injection.lifecycle import injected
from attnzoo.injection.paths import within
from attnzoo.tracing.shadow import unwrap

Maps = dict[str, dict[str, Tensor]]


def attention_maps(model: nn.Module, /, *args: object, **kwargs: object) -> Maps:
    """Run the model once in eval mode, and record the gates: the tensors that its blocks multiply by.

    In blocks from elsewhere, the sigmoid layers count as gates.

    Args:
        model: A model with injected blocks, or with attnzoo's blocks written into it.
        *args: The model's arguments.
        **kwargs: The model's keyword arguments.

    Returns:
        The gates by their block's path, and then by name. A channel gate is N × C × 1 × 1, a spatial one
        N × 1 × H × W, and so on, with as many axes as the block's input has. A gate's second call is `name#2`.

    >>> from attnzoo import CBAM
    >>> maps = attention_maps(nn.Sequential(CBAM(8)), torch.randn(1, 8, 5, 6))
    >>> {name: tuple(gate.shape) for name, gate in maps["0"].items()}
    {'channel_gate': (1, 8, 1, 1), 'spatial_gate': (1, 1, 5, 6)}
    """
    model = unwrap(model)
    maps: Maps = {}

    def record(block: str, name: str, module: nn.Module, inputs: object, output: Tensor) -> None:
        gates = maps.setdefault(block, {})
        calls = sum(key.partition("#")[0] == name for key in gates)
        gates[f"{name}#{calls + 1}" if calls else name] = output.detach().clone()

    with contextlib.ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = False
        for path, block in _outermost_blocks(model).items():
            for name, module in block.named_modules():
                if isinstance(module, Reported) or "sigmoid" in type(module).__name__.lower():
                    undo.enter_context(module.register_forward_hook(functools.partial(record, path, name)))
        with torch.no_grad():
            model(*args, **kwargs)
    if not maps:
        raise ValueError(
            f"No attention gate ran in {type(model).__name__}. Inject or load a block that has one; "
            "in a block of your own, make the gate an nn.Sigmoid layer."
        )
    return maps


def _outermost_blocks(model: nn.Module) -> dict[str, nn.Module]:
    attached, blocks = injected(model), {}
    paths: set[str] = set()
    for path, module in model.named_modules():
        if (isinstance(module, Block) or path in attached) and not within(path, paths):
            blocks[path] = module
            paths.add(path)
    return blocks
