"""Make transformers' `from_pretrained` restore attention, and refuse to drop it where attnzoo is not imported."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import modeling_utils
from transformers.configuration_utils import PreTrainedConfig
from transformers.modeling_utils import PreTrainedModel

from attnzoo.injection import checkpoints, state_dicts
from attnzoo.injection.backbone import is_attention
from attnzoo.injection.checkpoints import RECIPE
from attnzoo.integrations import notice
from attnzoo.integrations.patching import Original, around

around(PreTrainedModel, "save_pretrained")(notice.save_pretrained)


@around(PreTrainedConfig, "to_diff_dict")
def _write_notice(original: Original, config: PreTrainedConfig) -> dict[str, Any]:
    # Only a model's `from_pretrained` reads this field, and saving a config leaves it out again.
    return original(config) | ({"transformers_weights": notice.NOTICE} if notice.is_due.get() else {})


@around(PreTrainedModel, "_load_pretrained_model", "model state_dict checkpoint_files")
def _load(
    original: Original,
    model: PreTrainedModel,
    state_dict: dict[str, Tensor] | None,
    checkpoint_files: list[str] | None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    report, *_ = result = original(model, state_dict, checkpoint_files, *args, **kwargs)
    if homeless := {key for key in report.unexpected_keys if is_attention(key)}:
        files = list(map(Path, checkpoint_files or ()))
        saved = state_dict or {key: value for file in files for key, value in checkpoints.attention_in(file).items()}
        source = str(files[0].parent) if files else "The state dict"
        needed = _sites_in_model(report.unexpected_keys)
        if _restore(model, saved, source) < needed or not any(key.endswith(RECIPE) for key in homeless):
            raise notice.cannot_restore(source, model)
        report.unexpected_keys -= homeless
    return result


@around(PreTrainedModel, "named_non_persistent_buffers")
def _buffers_to_refill(original: Original, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Tensor]]:
    """Loading ends by emptying these, for the host to fill again."""
    return ((key, buffer) for key, buffer in original(*args, **kwargs) if buffer.is_meta or not is_attention(key))


@around(modeling_utils, "_get_resolved_checkpoint_files")
def _pass_notice(original: Original, *args: Any, **kwargs: Any) -> Any:
    if "attnzoo.load(" in (kwargs.get("transformers_explicit_filename") or ""):
        del kwargs["transformers_explicit_filename"]
    return original(*args, **kwargs)


def _sites_in_model(unexpected: set[str]) -> int:
    """How many of the saved sites are in layers that the model has. An encoder, say, leaves out the decoder's."""
    absent = [key for key in unexpected if not is_attention(key)]
    parents = [key.removesuffix(f".{RECIPE}").rpartition(".")[0] for key in unexpected if key.endswith(RECIPE)]
    return sum(not any(key.startswith(f"{parent}.") for key in absent) for parent in parents)


def _restore(model: nn.Module, saved: dict[str, Tensor], source: str) -> int:
    """The number of sites that got their blocks."""
    if getattr(model, "_hf_peft_config_loaded", False):
        from attnzoo.integrations import peft

        return len(peft.restore(model, saved, source))
    base = f"{model.base_model_prefix}."  # either the model or the checkpoint may have a head around the base
    for add, remove in [("", ""), (base, ""), ("", base)]:
        tensors = {add + key.removeprefix(remove): value for key, value in saved.items()}
        if restored := state_dicts.restore(model, tensors, source):
            return len(restored)
    return 0
