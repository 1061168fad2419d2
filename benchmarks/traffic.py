"""Each block's passes over its input on a GPU, as a model and not a measurement. It needs no GPU.

Every operator and kernel is taken to read its arguments and write its results once. Kernels are planned
as on a GPU, and not run.

python -m benchmarks.traffic
"""

import contextlib
import math
import os
from unittest import mock

os.environ["TRITON_INTERPRET"] = "1"  # so that the back end takes CPU tensors

import torch
from triton.runtime.interpreter import InterpretedFunction

import attnzoo
from attnzoo import compat
from attnzoo.backends.triton import checks
from attnzoo.utils.tables import Column, Table

SHAPE = (64, 64, 56, 56)
FORMATS = (torch.channels_last, torch.contiguous_format)
# The most passes in inference and in training.
TARGETS = {
    **{(name, None): (3, 7) for name in ("se", "eca")},
    **{(name, None): (4.5, 13) for name in ("ca", "bam", "csam", "cbam")},
    ("rema", 2): (50, 150),
    ("rema", 4): (50, 160),
}


class Traffic(compat.TorchDispatchMode):
    moved = 0

    def add(self, *values):
        for tensor in compat.tree_leaves(values):
            if isinstance(tensor, torch.Tensor):
                held = math.prod(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
                self.moved += held * tensor.element_size()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket in (torch.ops.aten.convolution, torch.ops.aten.convolution_backward):
            result = room_for_convolution(operator, args)
        else:
            result = operator(*args, **(kwargs or {}))
        if not (operator.is_view or any(word in str(operator) for word in ("empty", "detach", "_unsafe_view"))):
            self.add(args, result)
        return result


def room_for_convolution(operator, args):
    """Only its shapes matter. It keeps its input's format, as on a GPU."""
    results = operator(*compat.tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), args))
    layout = torch.contiguous_format if args[0].is_contiguous() else torch.channels_last

    def room(like):
        return torch.empty_like(like, device="cpu", memory_format=layout if like.ndim == 4 else torch.contiguous_format)

    return compat.tree_map_only(torch.Tensor, room, results)


@contextlib.contextmanager
def counting(backend):
    traffic = Traffic()
    with (
        attnzoo.backend(backend),
        mock.patch.object(compat, "is_intercepted", lambda: False),
        mock.patch.object(checks, "passes", lambda *args: True),
        mock.patch.object(InterpretedFunction, "run", lambda kernel, **arguments: traffic.add(arguments)),
        traffic,
    ):
        yield traffic


def passes(name, scale, training, memory_format, backend="triton"):
    block = attnzoo.create(name, SHAPE[1], dtype=torch.bfloat16, **({"scale": scale} if scale else {})).train(training)
    x = torch.zeros(SHAPE, dtype=torch.bfloat16).contiguous(memory_format=memory_format).requires_grad_(training)
    with torch.set_grad_enabled(training), counting(backend) as traffic:
        y = block(x)
        if training:
            torch.autograd.grad(y, [x, *block.parameters()], torch.empty_like(y))
    return traffic.moved / x.nbytes


if __name__ == "__main__":
    rows, columns = [], [Column("block", "Block")]
    for (name, scale), targets in TARGETS.items():
        rows.append({"block": f"{name}, scale {scale}" if scale else name})
        for training, mode in enumerate(("Inference", "Training")):
            rows[-1][f"{mode}, reference"] = f"{passes(name, scale, bool(training), FORMATS[0], 'reference'):.1f}"
            rows[-1][f"{mode}, Triton"] = ", ".join(f"{passes(name, scale, bool(training), f):.1f}" for f in FORMATS)
            rows[-1][f"{mode}, target"] = str(targets[training])
    print(Table([*columns, *(Column(key, key) for key in list(rows[0])[1:])], rows).render("markdown"))
