"""Make diffusers' `from_pretrained` restore attention, and refuse to drop it where attnzoo is not imported."""

import json
from pathlib import Path
from typing import Any

from diffusers.configuration_utils import ConfigMixin
from diffusers.models.modeling_utils import ModelMixin
from torch import Tensor, nn

from attnzoo.injection import checkpoints, state_dicts
from attnzoo.injection.attachment import attachments
from attnzoo.injection.backbone import is_attention
from attnzoo.injection.checkpoints import RECIPE
from attnzoo.integrations import notice
from attnzoo.integrations.patching import Original, around

_FIELD, _KEPT = "quantization_config", "_attnzoo_quantization_config"

around(ModelMixin, "save_pretrained")(notice.save_pretrained)


@around(ConfigMixin, "to_json_string")
def _write_notice(original: Original, model: ConfigMixin) -> str:
    if not notice.is_due.get():
        return original(model)
    fields = json.loads(original(model))
    fields |= {_FIELD: {"quant_method": notice.NOTICE}, _KEPT: fields.get(_FIELD)}
    return json.dumps(fields, indent=2, sort_keys=True) + "\n"


@around(ModelMixin, "_load_pretrained_model", "cls model state_dict resolved_model_file _ loaded_keys")
def _load(
    original: Original,
    kind: type,
    model: nn.Module,
    state_dict: dict[str, Tensor] | None,
    files: list[str],
    source: str,
    keys: list[str],
    *args: Any,
    **kwargs: Any,
) -> Any:
    homeless = set(filter(is_attention, keys))
    if not homeless or any(attachments(model)):  # a subclass may inject in its constructor
        return original(kind, model, state_dict, files, source, keys, *args, **kwargs)
    shards = [state_dict] if state_dict else [checkpoints.attention_in(Path(file)) for file in files]
    saved = {key: value for shard in shards for key, value in shard.items() if key in homeless}
    result = original(kind, model, state_dict, files, source, [k for k in keys if k not in homeless], *args, **kwargs)
    if len(state_dicts.restore(model, saved, str(source))) < max(sum(key.endswith(RECIPE) for key in saved), 1):
        raise notice.cannot_restore(str(source), model)
    return result


@around(ConfigMixin, "_dict_from_json_file")
def _pass_notice(original: Original, *args: Any, **kwargs: Any) -> dict[str, Any]:
    fields = original(*args, **kwargs)
    if _KEPT in fields:
        del fields[_FIELD]
        fields |= {_FIELD: kept} if (kept := fields.pop(_KEPT)) else {}
    return fields
