"""Every private name of torch that attnzoo uses, apart from a module's own tables of children and tensors.

A torch release may drop any of them. Without one that the dispatcher needs, `COMPLETE` is False and
every operation takes its reference form. The others raise when they are used.
"""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
import torch.utils._device
from torch import Tensor, nn
from torch._ops import OpOverload as OpOverload
from torch.autograd import forward_ad
from torch.nn.modules import module as _module
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

BatchNorm = nn.modules.batchnorm._BatchNorm
ConvNd = nn.modules.conv._ConvNd

_Function = TypeVar("_Function", bound=Callable[..., object])

_missing: list[str] = []


def _find(path: str, root: object = torch) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), root)
    except AttributeError:
        _missing.append(path)
        return None


_functorch_is_active = _find("_C._are_functorch_transforms_active")
_dispatch_modes = _find("_C._len_torch_dispatch_stack")
_function_modes = _find("_C._len_torch_function_stack")
_function_mode_at = _find("_C._get_function_stack_at")
_DeviceContext = _find("utils._device.DeviceContext")
has_storage: Callable[[Tensor], bool] = _find("_C._has_storage")
backward_pass_id: Callable[[], int] = _find("_C._current_graph_task_id")
will_run_in_this_pass: Callable[[object], bool] = _find("_C._will_engine_execute_node")
is_tracing: Callable[[], bool] = _find("_C._is_tracing") or torch.jit.is_tracing
_find("compiler._is_exporting_flag")
_find("autograd.forward_ad._current_level")
_find("nn.Conv2d._conv_forward")
_find("Tensor._is_view")
for _kind in ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"):
    _find(f"_global_{_kind}", _module)
    _find(f"_{_kind}", nn.Identity())

COMPLETE = not _missing


class EagerDispatchMode(TorchDispatchMode):
    """A mode under which nothing compiles. Torch's own would import the compiler."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def is_exporting() -> bool:
    """Dynamo in torch 2.11 answers `torch.compiler.is_exporting()` with True for every compilation."""
    return torch.compiler._is_exporting_flag


def constant_when_compiling(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without importing the whole compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_intercepted() -> bool:
    """Whether anything watches or redefines operators: torch.func, forward-mode autograd or a mode."""
    if _functorch_is_active() or forward_ad._current_level >= 0:
        return True
    if torch.compiler.is_compiling():
        return False
    modes = _function_modes()
    # `torch.set_default_device` is a mode too, and keeps itself at the bottom of the stack.
    return _dispatch_modes() > 0 or modes > 1 or (modes == 1 and type(_function_mode_at(0)) is not _DeviceContext)


def is_hooked(module: nn.Module) -> bool:
    """Whether calling `module` runs a hook, its own or a global one."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
    )


def is_patched(layer: nn.Module) -> bool:
    """Whether the code of a Conv1d, Conv2d or Conv3d was replaced, on the layer or on its class."""
    own, kind = layer.__dict__, type(layer)
    forward, conv_forward = _STOCK[kind]
    return (
        "forward" in own
        or "_conv_forward" in own
        or kind.forward is not forward
        or kind._conv_forward is not conv_forward  # type: ignore[attr-defined]
    )


def _stock(kind: type, name: str) -> object:
    """Torch's own method of a convolution, or None if it was replaced before attnzoo was imported."""
    method = getattr(kind, name, None)
    return method if getattr(method, "__globals__", None) is vars(nn.modules.conv) else None


_STOCK: dict[type, tuple[object, object]] = {
    kind: (_stock(kind, "forward"), _stock(kind, "_conv_forward")) for kind in (nn.Conv1d, nn.Conv2d, nn.Conv3d)
}


def forward_hooks(module: nn.Module) -> dict[int, Callable[..., Any]]:
    """The module's own table of forward hooks."""
    return module._forward_hooks


def hook_takes_keywords(module: nn.Module, key: int) -> bool:
    """Whether a forward hook or pre-hook was registered `with_kwargs`."""
    return key in module._forward_hooks_with_kwargs or key in module._forward_pre_hooks_with_kwargs


def forward_pre_hooks(module: nn.Module) -> dict[int, Callable[..., Any]]:
    """The module's own table of forward pre-hooks."""
    return module._forward_pre_hooks


def remove_hooks(module: nn.Module, matches: Callable[[object], bool]) -> None:
    """Remove hooks on `forward` or after `load_state_dict`, whose handles are long gone."""
    for table in (module._forward_hooks, module._forward_pre_hooks, module._load_state_dict_post_hooks):
        for key in [key for key, hook in table.items() if matches(hook)]:
            del table[key]
            module._forward_pre_hooks_with_kwargs.pop(key, None)


def sequence_number() -> int:
    """The number that autograd will give to this thread's next node."""
    return torch.autograd._get_sequence_nr()


def running_node_number() -> int | None:
    """The sequence number of the node whose backward is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def assert_in_graph(condition: Tensor, message: str) -> None:
    """An assertion that compiled and exported graphs keep."""
    torch._assert_async(condition, message)


def assume(condition: bool) -> None:
    """Tell the compiler a fact about a size that depends on values. The graph checks it."""
    torch._check(condition)


def set_while_compiling(owner: object, name: str, value: object) -> None:
    """`setattr`, which the caller will undo. Inside a checkpoint, Dynamo would refuse it."""
    from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer as unchecked

    unchecked(_set, owner, name, value)


def _set(owner: object, name: str, value: object) -> None:
    setattr(owner, name, value)


def is_fx_tracing() -> bool:
    """Whether torch.fx is tracing symbolically. `torch.fx._symbolic_trace.is_fx_tracing` logs a warning."""
    return bool(torch.fx._symbolic_trace.is_fx_symbolic_tracing())


def is_compiled(module: nn.Module) -> bool:
    """Whether calling `module` enters torch.compile."""
    return module._compiled_call_impl is not None or hasattr(module.forward, "_torchdynamo_orig_callable")


def compiled_original(module: nn.Module) -> nn.Module | None:
    """The model inside `module`, if that is a wrapper from torch.compile."""
    return None if isinstance(module, torch.jit.ScriptModule) else module._modules.get("_orig_mod")


def redirect_calls(module: nn.Module, call: Callable[..., object]) -> None:
    """Have `module(...)` go to `call`, in place of its hooks and `forward`."""
    module.__dict__["_compiled_call_impl"] = call


def is_compiler_imported() -> bool:
    """Whether anything can have been compiled yet."""
    return "torch._dynamo" in sys.modules


def is_view(tensor: Tensor) -> bool:
    """Whether autograd regards `tensor` as a view of another."""
    return tensor._is_view()


def native_library() -> str:
    """The file through which torch's OpenMP runtime, if it has one, can be reached."""
    return torch._C.__file__


def below_autograd() -> AbstractContextManager[object]:
    """A context in which composite operators reach a dispatch mode whole."""
    return torch._C._AutoDispatchBelowAutograd()


def is_composite(operator: OpOverload) -> bool:
    """Not `has_kernel_for_dispatch_key`, which also counts the compiler's Python decompositions."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key)


def decompose(operator: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """Run a composite operator as the operators that it is made of."""
    return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def operator_name(operator: OpOverload) -> str:
    """Such as "add", without the namespace or overload."""
    return operator._opname


def is_mutable(operator: OpOverload) -> bool:
    """Whether an operator writes to any of its arguments."""
    return operator._schema.is_mutable


def written(operator: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
    """The arguments that an operator may write to: tensors, or lists of them."""
    return [args[index] if index < len(args) else kwargs.get(name) for index, name in _written_arguments(operator)]


@functools.cache
def _written_arguments(operator: OpOverload) -> list[tuple[int, str]]:
    return [
        (index, argument.name)
        for index, argument in enumerate(operator._schema.arguments)
        # The norms do not declare that they update their statistics.
        if (argument.alias_info and argument.alias_info.is_write) or argument.name in ("running_mean", "running_var")
    ]


def storage_id(tensor: Tensor) -> int:
    """The same number for all views of one storage, even an empty one."""
    return tensor.untyped_storage()._cdata


def as_parameter(tensor: Tensor) -> Tensor:
    """`tensor` as a frozen parameter, without the operator calls that `nn.Parameter` makes."""
    return Tensor._make_subclass(nn.Parameter, tensor, False)


def cpu_allocations(step: Callable[[], object]) -> list[int]:
    """The bytes that `step` allocates and (negative) frees, in order."""
    # The Kineto profiler would do, but writes its own log lines to standard error.
    profiler = torch._C._profiler
    torch.autograd._enable_profiler_legacy(
        profiler.ProfilerConfig(
            profiler.ProfilerState.CPU, False, True, False, False, False, profiler._ExperimentalConfig()
        )
    )
    try:
        step()
    finally:
        records = torch.autograd._disable_profiler_legacy()
    return [event.cpu_memory_usage() for thread in records for event in thread if event.kind() == "memory_alloc"]
