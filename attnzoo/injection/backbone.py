"""What an attention-only file keeps of its host, and which hosts it fits.

The backbone is the host up to its last residual block. Whatever follows is a head, and may differ.
"""

import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from attnzoo.blocks.starts import is_at_start
from attnzoo.injection.attachment import CHILD, attachments
from attnzoo.injection.paths import lineage
from attnzoo.injection.recipes import Description
from attnzoo.utils import storage
from attnzoo.utils.messages import first_few

BASELINE = "_attnzoo_baseline"
SAMPLES = "_attnzoo_samples"

_SAMPLE_SIZE = 1024

# Weights count as the same if they agree in one of these, so a host may be loaded in half precision.
_PRECISIONS = (torch.float32, torch.float16, torch.bfloat16)
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def is_attention(key: str) -> bool:
    """Whether a state-dict key belongs to an injected block."""
    return CHILD in key.split(".")


def host_tensors(host: nn.Module) -> dict[str, Tensor]:
    """The host's own parameters and buffers."""
    state = host.state_dict(keep_vars=True)
    return {key: state[key] for key in storage.shapes(state) if not is_attention(key)}


def remember(host: nn.Module) -> None:
    """Note the host's values, so that a later attention-only file can keep those that training changes."""
    tensors = host_tensors(host)
    if BASELINE in host.__dict__ and (carriers := [path for path, _, _ in attachments(host)]):
        # A head that was trained before, as one from an attention-only file was, stays trained.
        modules, trained = _backbone(host, carriers), _changed(tensors, host.__dict__[BASELINE])
        tensors = {key: tensors[key] for key in tensors if key not in trained or key.rpartition(".")[0] in modules}
    host.__dict__[BASELINE] = _baseline(tensors.values())


def sample(host: nn.Module) -> None:
    """`remember` by a few values of each tensor, which is cheap enough for every injection."""
    if SAMPLES not in host.__dict__:
        host.__dict__[SAMPLES] = _baseline(_samples(host).values())


def divide(host: nn.Module) -> tuple[set[str], dict[str, list[int]]]:
    """The host's keys that were trained with the attention, and a fingerprint of each other one that it depends on."""
    tensors = host_tensors(host)
    baselines = [module.__dict__[BASELINE] for module in host.modules() if BASELINE in module.__dict__]
    weights = {key: tensor for key, tensor in tensors.items() if isinstance(tensor, nn.Parameter)}
    trainable = {key for key, weight in weights.items() if weight.requires_grad}
    trained = trainable if _are_few(trainable, weights) else set()
    if baselines:
        trained |= _changed(tensors, frozenset().union(*baselines))
    elif _are_few(trainable, weights):  # frozen by hand, which does not stop running statistics
        trained |= tensors.keys() - weights.keys()
    else:
        changed = _changed(_samples(host), host.__dict__[SAMPLES]) if SAMPLES in host.__dict__ else set()
        trained = changed & tensors.keys() if _are_few(changed, weights) else set()  # the optimiser had only these
        if not changed and all(is_at_start(attachment.block) for _, _, attachment in attachments(host)):
            return set(), {}  # nothing was trained, so the file suits any weights
    return trained, {key: _fingerprint(t) for key, t in tensors.items() if key not in trained and t.is_floating_point()}


def fitting(host: nn.Module, description: Description, trained: dict[str, Tensor], source: str) -> dict[str, Tensor]:
    """The `trained` host tensors that `host` has a place for. Raises if its backbone is another."""
    saved, fingerprints = description["host_shapes"], description.get("fingerprints", {})
    tensors = host_tensors(host)
    shapes, modules = storage.shapes(tensors), _backbone(host, [site["place"]["path"] for site in description["sites"]])

    def head_of(key: str) -> str | None:
        outside = [path for path in lineage(key.rpartition(".")[0]) if path not in modules]
        return outside[-1] if outside else None

    def problem(keys: Iterable[str]) -> str | None:
        keys = list(keys)
        if found := storage.mismatch(*({key: side[key] for key in keys if key in side} for side in (saved, shapes))):
            return found
        other = [
            key for key in keys if key in fingerprints and not {*fingerprints[key]} & {*_fingerprint(tensors[key])}
        ]
        return f"the model has other weights in {first_few(other)}" if other else None

    order = list(saved)
    end = max((index for index, key in enumerate(order) if key in shapes and head_of(key) is None), default=-1)
    if found := problem(dict.fromkeys([*order[: end + 1], *(key for key in shapes if head_of(key) is None)])):
        raise ValueError(
            f"{source} holds attention for a different {description['host']}: {found}. "
            "Build the host with the weights that the attention was trained on, and load it into that."
        )
    heads = {head_of(key) for key in trained} - {None}
    if others := {head for head in heads if problem(key for key in saved | shapes if head_of(key) == head)}:
        message = (
            f"The trained {first_few(sorted(map(str, others)))} in {source} is not loaded: this model has another."
        )
        warnings.warn(message, stacklevel=4)
    return {key: tensor for key, tensor in trained.items() if head_of(key) not in others}


def _backbone(host: nn.Module, carriers: list[str]) -> set[str]:
    """The paths of all modules up to the last that is of the same class as one with a site."""
    modules = dict(host.named_modules(remove_duplicate=False))
    kinds = {next(_kinds_around(modules, carrier), None) for carrier in carriers}
    ends = {*carriers, *(path for path, module in modules.items() if type(module) in kinds)}
    paths = list(modules)
    last = max(index for index, path in enumerate(paths) if not ends.isdisjoint(lineage(path)))
    return set(paths[: last + 1])


def _kinds_around(modules: Mapping[str, nn.Module], carrier: str) -> Iterator[type]:
    for path in [*list(lineage(carrier))[1:], carrier]:
        if path and modules[path]._modules and not isinstance(modules[path], _CONTAINERS):
            yield type(modules[path])


def _are_few(keys: set[str], weights: Mapping[str, Tensor]) -> bool:
    return 2 * sum(weights[key].numel() for key in keys & weights.keys()) < sum(map(Tensor.numel, weights.values()))


def _samples(host: nn.Module) -> dict[str, Tensor]:
    tensors = [*host.named_parameters(remove_duplicate=False), *host.named_buffers(remove_duplicate=False)]
    return {
        key: storage.whole(tensor).flatten()[:: 1 + tensor.numel() // _SAMPLE_SIZE]
        for key, tensor in tensors
        if type(tensor) in (Tensor, nn.Parameter) or hasattr(tensor, "full_tensor")  # not lazy, or packed by a library
        if _has_plain_values(tensor) and not is_attention(key)
    }


def _baseline(tensors: Iterable[Tensor]) -> frozenset[int]:
    return frozenset(checksum for tensor in filter(_has_plain_values, tensors) for checksum in _fingerprint(tensor))


def _changed(tensors: Mapping[str, Tensor], baseline: frozenset[int]) -> set[str]:
    return {key for key, tensor in tensors.items() if _has_plain_values(tensor) and _checksum(tensor) not in baseline}


def _has_plain_values(tensor: Tensor) -> bool:
    return not (tensor.is_meta or tensor.is_quantized) and tensor.layout is torch.strided


def _fingerprint(tensor: Tensor) -> list[int]:
    if not tensor.is_floating_point():
        return [_checksum(tensor)]
    whole = storage.gathered(tensor)
    return [_checksum(whole.to(dtype)) for dtype in _PRECISIONS]


def _checksum(tensor: Tensor) -> int:
    whole = storage.gathered(tensor)
    whole = whole.float() if whole.dtype == torch.float64 else whole
    return zlib.crc32(whole.reshape(-1).view(torch.uint8).numpy())  # type: ignore[arg-type]
