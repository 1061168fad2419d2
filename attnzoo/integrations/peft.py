"""Make injected blocks part of a peft adapter: trained with it, saved with it and switched off with it."""

from collections.abc import Iterator, Sequence
from typing import Any, SupportsIndex

import peft
import torch
from peft import LoraModel, PeftModel, peft_model
from peft.config import PeftConfigMixin
from peft.tuners import tuners_utils
from peft.utils import AuxiliaryTrainingWrapper, ModulesToSaveWrapper, other
from torch import Tensor, nn

from attnzoo.injection import state_dicts
from attnzoo.injection.attachment import Attachment, attachment_of, attachments
from attnzoo.injection.backbone import is_attention
from attnzoo.integrations import notice
from attnzoo.integrations.patching import Original, around
from attnzoo.utils import storage

_TASK = "attnzoo_task_type"

State = dict[str, Tensor]


def base_model(model: nn.Module) -> nn.Module:
    """The model whose layers peft wraps."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def with_host_names(tensors: State) -> State:
    """An adapter's tensors, without the further copies of a block that lies inside one of `modules_to_save`."""
    return {_host_name(key): value for key, value in tensors.items() if not _is_copy(key)}


def load_adapter(model: PeftModel, tensors: State, source: str) -> None:
    """Load an adapter's own weights into the model's active adapter."""
    names = model.active_adapters  # a method in transformers' own models
    name = (names() if callable(names) else names)[0]
    own = peft.get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    saved, needed = (storage.shapes(with_host_names(side)) for side in (tensors, own))
    host = set(map(_host_name, model.state_dict())) - needed.keys()  # embeddings may be saved too
    if problem := storage.mismatch({key: shape for key, shape in saved.items() if key not in host}, needed):
        raise ValueError(f"{source} holds another adapter: {problem}. Build the model with PeftModel.from_pretrained.")
    peft.set_peft_model_state_dict(model, tensors, adapter_name=name)


def restore(model: nn.Module, saved: State, source: str) -> list[Attachment]:
    """Add the blocks of an adapter that is being loaded, at the sites that lack them."""
    host, tensors = base_model(model), with_host_names(saved)
    for path, module in host.named_modules():
        if isinstance(module, ModulesToSaveWrapper) and not attachment_of(module):
            inside = [key for key in tensors if key.startswith(f"{path}.")]
            newest = f"{path}.modules_to_save.{list(module.modules_to_save)[-1]}"
            tensors |= {newest + key.removeprefix(path): tensors.pop(key) for key in inside}
    configs = list(model.peft_config.values())  # type: ignore[operator]
    if len(configs) > 1 and not any(attachments(host)):
        raise RuntimeError(_own_model(f"{source} has attention, and this model's other adapters have none"))
    restored = state_dicts.restore(host, tensors, source)
    for attachment in restored:
        attachment.requires_grad_(not configs[-1].inference_mode)
    return restored


def _host_name(key: str) -> str:
    """Prompt learning has one wrapper less."""
    return key.removeprefix("base_model.model." if key.startswith("base_model.model.") else "base_model.")


def _is_copy(key: str) -> bool:
    return not {"original_module", "modules_to_save"}.isdisjoint(key.split("."))


def _own_model(problem: str) -> str:
    return f"{problem}. All adapters share a model's attnzoo blocks, so load each adapter into a model of its own."


class AdaptedAttachment(Attachment, AuxiliaryTrainingWrapper):
    """An attachment with the interface of peft's `modules_to_save`. All of a model's adapters share its block."""

    __getattr__ = nn.Module.__getattr__

    _adapters: frozenset[str] = frozenset()
    _active_adapter = ()
    _loaded_from: str | None = None
    _loading: str | None = None
    _enabled_before: bool | None = None
    """Set while peft has switched the block off, which `attnzoo.disabled` may have done already."""

    @property
    def disable_adapters(self) -> bool:
        return self._enabled_before is not None

    def enable_adapters(self, enabled: bool) -> None:
        if enabled and self._enabled_before is not None:
            self.enabled, self._enabled_before = self._enabled_before, None
        elif not enabled and self._enabled_before is None:
            self.enabled, self._enabled_before = False, self.enabled

    def check_set_adapter(self, adapter_name: str | list[str]) -> None:
        return None

    def set_adapter(self, adapter_names: str | list[str], inference_mode: bool = False) -> None:
        self.requires_grad_(not inference_mode)

    def set_requires_grad(self, adapter_names: str | Sequence[str], requires_grad: bool = True) -> None:
        self.requires_grad_(requires_grad)

    def delete_adapter(self, adapter_name: str, new_active_adapters: list[str] | None) -> None:
        if adapter_name == self._loaded_from:
            self._loaded_from = None

    def _get_available_adapters(self) -> set[str]:
        return set()

    def adapter_state_dict(self, adapter_name: str, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        return self.state_dict() | state_dict  # under FSDP and DeepSpeed the given one has the gathered weights

    def adapter_state_dict_load_map(self, adapter_name: str) -> dict[str, str]:
        self._loading = adapter_name
        self.__dict__.pop("lacks_adapter", None)
        return {}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        adapter, self._loading = self._loading, None
        own = dict(self.named_parameters(prefix.removesuffix(".")))
        saved = {key: value for key, value in state_dict.items() if key.startswith(prefix)}
        if adapter and self._loaded_from not in (None, adapter):
            if not saved or not all(torch.equal(saved[key].to(own[key]), own[key]) for key in own.keys() & saved):
                pair = f"{self._loaded_from!r} and {adapter!r}"
                raise RuntimeError(_own_model(f"The adapters {pair} were saved with different attention"))
        elif adapter and saved:
            self._loaded_from = adapter
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def unload_and_optionally_merge_module(self, *args: Any, **kwargs: Any) -> nn.Module:
        return self

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        return object.__new__, (Attachment,), self.__getstate__()  # so that a merged model opens without peft


def _named_modules(attachment: Attachment, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
    # peft finds its modules by walking a model, which may have been injected, copied or unpickled at any time.
    if not torch.compiler.is_compiling() and type(attachment) is Attachment:
        attachment.__class__ = AdaptedAttachment
    return nn.Module.named_modules(attachment, *args, **kwargs)


Attachment.named_modules = _named_modules  # type: ignore[method-assign, assignment]


@around(tuners_utils, "check_target_module_exists")
def _is_target(original: Original, config: PeftConfigMixin, key: str) -> object:
    return not is_attention(key) and original(config, key)


@around(other, "_is_valid_match", "key target_key")
def _is_module_to_save(original: Original, key: str, target_key: str) -> bool:
    return not is_attention(key) and original(key, target_key)


@around(PeftModel, "_setup_prompt_encoder", "self adapter_name")
def _add_prompts(original: Original, model: PeftModel, adapter_name: str) -> None:
    """It freezes everything in the model."""
    original(model, adapter_name)
    for _, _, attachment in attachments(model):
        attachment.requires_grad_(not model.peft_config[adapter_name].inference_mode)


@around(LoraModel, "_enable_peft_forward_hooks", "self")
def _mix_adapters(original: Original, model: LoraModel, *args: Any, **kwargs: Any) -> object:
    if "__base__" in (kwargs.get("adapter_names") or ()) and any(found.enabled for _, _, found in attachments(model)):
        raise ValueError(
            "attnzoo's blocks run on the whole batch, so adapter_names cannot give some samples the base model. "
            "Run those in a call of their own, under disable_adapter()."
        )
    return original(model, *args, **kwargs)


@around(peft_model, "get_layer_status")
def _layer_status(original: Original, model: nn.Module) -> list[peft_model.TunerLayerStatus]:
    """It reports on what belongs to single adapters."""
    return [status for status in original(model) if not is_attention(status.name)]


@around(peft_model, "set_peft_model_state_dict")
def _set_state(original: Original, model: nn.Module, state: State, *args: Any, **kwargs: Any) -> Any:
    if any(map(is_attention, state)):
        restore(model, state, "The adapter")
        present = model.state_dict()
        state = {key: value for key, value in state.items() if key in present or not _is_copy(key)}
    return original(model, state, *args, **kwargs)


@around(PeftConfigMixin, "from_json_file")
def _pass_notice(original: Original, *args: Any, **kwargs: Any) -> dict[str, Any]:
    fields = original(*args, **kwargs)
    if _TASK in fields:
        fields["task_type"] = fields.pop(_TASK)
    return fields


@around(PeftConfigMixin, "to_dict")
def _write_notice(original: Original, config: PeftConfigMixin) -> dict[str, Any]:
    return original(config) | ({"task_type": notice.NOTICE, _TASK: config.task_type} if notice.is_due.get() else {})


around(PeftModel, "save_pretrained")(notice.save_pretrained)
