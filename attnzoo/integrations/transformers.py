"""Read the names under which `save_pretrained` stores a model, which are often those of an older release."""

import copy
from collections.abc import Container

import transformers
from torch import Tensor, nn

from attnzoo.injection.attachment import CHILD


def with_current_names(host: nn.Module, tensors: dict[str, Tensor], wanted: Container[str]) -> dict[str, Tensor]:
    """`tensors` as `from_pretrained` would rename, split and join them for `host`, whose keys are `wanted`."""
    if int(transformers.__version__.split(".")[0]) < 5 or not _is_theirs(host) or all(key in wanted for key in tensors):
        return tensors
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules = get_model_conversion_mapping(host)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    converter_of = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    result, conversions = {}, {}
    for key in sorted(tensors, key=loading.dot_natural_key):
        _, separator, inside = key.partition(f".{CHILD}.")
        name, pattern = loading.rename_source_key(key, renamings, [] if separator else converters)
        if separator and name not in wanted:  # a rule for the host may also match a layer of the block
            name = name.partition(separator)[0] + separator + inside
        if name not in wanted and key in wanted:
            result[key] = tensors[key]
        elif pattern is None:
            result[name] = tensors[key]
        else:
            if name not in conversions:
                conversions[name] = copy.deepcopy(converter_of[pattern])
            conversions[name].add_tensor(name, key, pattern, tensors[key])
    for name, conversion in conversions.items():
        for target, value in conversion.convert(name, model=host, config=host.config).items():
            result[target] = value[0] if isinstance(value, list) else value
    return result


def _is_theirs(host: nn.Module) -> bool:
    return hasattr(host, "base_model_prefix") and isinstance(host, transformers.PreTrainedModel)
