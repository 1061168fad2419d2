"""Count a model's parameters and arithmetic."""

from collections import defaultdict
from collections.abc import Sequence

from torch import nn

from attnzoo.blocks import Block, Ghost
from attnzoo.injection.attachment import CHILD
from attnzoo.injection.paths import lineage, within
from attnzoo.profiling import operators
from attnzoo.profiling.cost import Cost, Profile
from attnzoo.profiling.counter import CostCounter
from attnzoo.profiling.packed import packed_parameters
from attnzoo.tracing.inputs import Inputs, as_inputs, guess_inputs
from attnzoo.tracing.run import dry_run
from attnzoo.tracing.shadow import unwrap

_REMEDY = "Give the input that it takes: a shape such as (1, 3, 224, 224), or example tensors."


def _counter() -> CostCounter:
    return CostCounter(operators.RULES)


def profile(
    model: nn.Module, /, *inputs: object, output_size: Sequence[int] | None = None, **kwargs: object
) -> Profile:
    """Count the parameters, MACs and FLOPs of one forward pass in eval mode.

    The pass runs on a copy without weights, so the model is untouched and any input size costs the same.
    A block counts as its paper's equations, whichever fast path would run it.

    Args:
        model: Any module but a TorchScript one.
        *inputs: The model's arguments; a shape stands for a tensor. With none, the input is guessed.
        output_size: (height, width) of the output, in place of an input size, as super-resolution
            papers count. The input is that size divided by the model's scale, rounded down.
        **kwargs: The model's keyword arguments.

    Returns:
        The totals, and the same by module, by operator, and for host and attention. Operators that have
        no rule are named in its `uncounted`.

    >>> profile(nn.Conv2d(3, 8, 3, padding=1), (1, 3, 10, 10))
    Profile(params=224, macs=21600, flops=43200, elementwise=0, fvcore=21600)
    """
    model = unwrap(model)
    candidates = [as_inputs(model, *inputs, **kwargs)] if inputs or kwargs else guess_inputs(model, batch=1)
    counter, used = dry_run(model, candidates, _counter, _REMEDY)
    if output_size is not None:
        counter, used = dry_run(model, [_for_output(used, counter.output_shape, output_size)], _counter, _REMEDY)
    return _summarise(model, counter, used)


def _for_output(inputs: Inputs, output_shape: tuple[int, ...], wanted: Sequence[int]) -> Inputs:
    image = inputs.tensors()[0]
    if image.ndim != 4 or len(output_shape) != 4:
        raise ValueError(f"output_size needs a model from image to image; this one turns {inputs} into {output_shape}.")
    if not isinstance(wanted, Sequence) or len(wanted) != 2 or min(wanted) < 1:
        raise ValueError(f"output_size must be (height, width), such as (720, 1280), got {wanted!r}.")
    size = [max(1, want * old // new) for want, old, new in zip(wanted, image.shape[2:], output_shape[2:], strict=True)]
    return inputs.map(lambda x: x.new_empty(*x.shape[:2], *size, device="meta") if x is image else x)


def _summarise(model: nn.Module, counter: CostCounter, inputs: Inputs) -> Profile:
    modules = dict(model.named_modules())
    attention = {
        path
        for path, module in modules.items()
        if path.rpartition(".")[2] == CHILD or (isinstance(module, Block) and not isinstance(module, Ghost))
    }
    result = Profile(
        input_shapes=[tuple(tensor.shape) for tensor in inputs.tensors()],
        uncounted=dict(counter.uncounted),
        by_module={path: Cost() for path in modules if path},
        by_operator={},
        host=Cost(),
        attention=Cost(),
    )
    own: dict[str, Cost] = defaultdict(Cost)
    for name, parameter in model.named_parameters():
        own[name.rpartition(".")[0]].params += parameter.numel()
    for path, module in modules.items():
        own[path].params += packed_parameters(module)
    for (path, operator), cost in counter.costs.items():
        own[path].add(cost)
        result.by_operator.setdefault(operator, Cost()).add(cost)
    for path, cost in own.items():
        (result.attention if within(path, attention) else result.host).add(cost)
        for ancestor in lineage(path):
            result.by_module.get(ancestor, result).add(cost)
    return result
