"""Models and checks that several test files, and the host sweep, share."""

import collections
import copy

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import attnzoo
from attnzoo.blocks import BUILT_IN
from tests import literal

BLOCKS = sorted(BUILT_IN)
FORMATS = [torch.contiguous_format, torch.channels_last]
EXACT = {"rtol": 1e-9, "atol": 1e-9}


def randomise(module, spread=0.3):
    """At an identity start, or behind a zeroed scale, a block would pass any test."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(torch.randn_like(parameter) * spread / max(1, parameter[0].numel()) ** 0.5)
    return module


def pair(name, channels=6, dtype=torch.float64, **options):
    """A block with random weights, and its equations as a function."""
    block = randomise(attnzoo.create(name, channels, dtype=dtype, **options)).eval()
    return block, lambda x: getattr(literal, name)(block, x)


def laid_out(x, memory_format):
    """`x` of any rank in one of `FORMATS`."""
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if memory_format == torch.channels_last else x.contiguous()


def sample(*shape):
    return torch.randn(shape or (2, 6, 5, 7), dtype=torch.float64)


def inject_random(model, block="cbam", **options):
    attnzoo.inject(model, block, **options)
    for attention in attnzoo.injected(model).values():
        randomise(attention, 1.0)
    return model


def output_and_gradients(function, module, x, grad=None):
    x = x.detach().requires_grad_()
    y = function(x)
    if grad is None:
        grad = torch.randn(y.shape, dtype=y.dtype, generator=torch.Generator().manual_seed(1)).to(y.device)
    return [y, *torch.autograd.grad(y, [x, *module.parameters()], grad)]


class Residual(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv1 = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.conv2 = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.bn = nn.BatchNorm2d(channels)

    def forward(self, x):
        out = self.bn(self.conv2(torch.relu(self.conv1(x))))
        out += x
        return out


def tiny_resnet(channels=8, blocks=2):
    layers = {"stem": nn.Conv2d(3, channels, 3, padding=1)}
    layers["body"] = nn.Sequential(*(Residual(channels) for _ in range(blocks)))
    layers["head"] = nn.Conv2d(channels, 4, 1)
    return nn.Sequential(collections.OrderedDict(layers)).eval()


def snapshot(model):
    """Everything about a model that a harmless call must leave alone."""
    return [
        (path, type(module), module.training, sorted(vars(module)), len(module._forward_hooks))
        for path, module in model.named_modules()
    ], {key: value.tolist() for key, value in model.state_dict().items()}


def tensors_of(output):
    output = dict(output) if isinstance(output, dict) else output
    return [leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()]


def check_host(model, args, block, once=True, **options):
    """Inject, run, train and eject for real. Returns the number of blocks.

    `once=False` allows for hosts that call one residual block several times, or ignore its result.
    """
    model.eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.abs().max() < 1e-3:  # a zeroed scale would hide the branch
                parameter.normal_(0, 0.1)

    def run():
        with torch.random.fork_rng():
            torch.manual_seed(0)  # some hosts add noise
            return tensors_of(model(*copy.deepcopy(args)))

    def backward(outputs):
        sum((output * torch.randn_like(output)).sum() for output in outputs).backward()

    with torch.no_grad():
        run()  # some hosts rebuild weights on their first pass
        before = run()
    keys, classes = list(model.state_dict()), [type(module) for module in model.modules()]

    attnzoo.inject(model, block, **options)
    blocks = attnzoo.injected(model)
    assert [key for key in model.state_dict() if "attnzoo" not in key] == keys
    with torch.no_grad():
        for got, want in zip(run(), before, strict=True):
            torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5 * want.abs().max().item())

    runs, carrier_runs, used = collections.Counter(), collections.Counter(), set()

    def watch_gradient(attention, args, output):
        if output.requires_grad:
            output.register_hook(lambda grad: used.add(attention) if grad is not None and grad.any() else None)

    for path, attention in blocks.items():
        randomise(attention)
        attention.register_forward_hook(lambda *_, path=path: runs.update([path]))
        attention.register_forward_hook(watch_gradient)
        carrier = model.get_submodule(path.removesuffix("attnzoo.block").rstrip("."))
        carrier.register_forward_pre_hook(lambda *_, path=path: carrier_runs.update([path]))
    attnzoo.freeze_host(model)
    outputs = run()
    assert runs == (dict.fromkeys(blocks, 1) if once else carrier_runs), f"blocks ran {set(runs.values())} times"
    try:
        backward(outputs)
    except RuntimeError:  # some hosts work in place in eval mode, and only train in train mode
        state = copy.deepcopy(model.state_dict())
        model.train()
        backward(run())
        model.eval().load_state_dict(state)
    for path, attention in blocks.items():
        grads = [parameter.grad for parameter in attention.parameters() if parameter.grad is not None]
        # Some hosts throw a branch away, or read only the class token of their last layer.
        assert any(grad.abs().sum() > 0 for grad in grads) or not (once or attention in used), path

    attnzoo.eject(model)
    assert list(model.state_dict()) == keys
    assert [type(module) for module in model.modules()] == classes
    with torch.no_grad():
        for got, want in zip(run(), before, strict=True):
            torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-6 * want.abs().max().item())
    return len(blocks)
