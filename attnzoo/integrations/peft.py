"""Make injected blocks part of a peft adapter: trained with it, saved with it and switched off with it."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from peft import PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from peft.utils import AuxiliaryTrainingWrapper
from torch import Tensor, nn

from attnzoo import storage
from attnzoo.injection.attachment import Attachment

PREFIX = "base_model.model."

# The first would wrap a copy for `modules_to_save`. The second reports on what belongs to single adapters.
_UNSEEN_BY = ("_set_trainable", "get_layer_status")


def adopt(
    attachment: Attachment, walk: Iterator[tuple[str, nn.Module]], caller: str
) -> Iterator[tuple[str, nn.Module]]:
    """What peft sees of an attachment: one module that it must keep, and no layer that `target_modules` could match."""
    attachment.__class__ = AdaptedAttachment
    attachment.__dict__.pop("lacks_adapter", None)
    return itertools.islice(walk, 0 if caller in _UNSEEN_BY else 1)


def base_model(model: nn.Module) -> nn.Module:
    """The model whose layers peft wraps."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def with_host_names(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """An adapter's tensors, without the further copies of a block that lies inside one of `modules_to_save`."""
    copies = {"original_module", "modules_to_save"}
    return {key.removeprefix(PREFIX): value for key, value in tensors.items() if copies.isdisjoint(key.split("."))}


def load_adapter(model: Any, tensors: dict[str, Tensor], source: str) -> None:
    """Load an adapter's own weights into the model's active adapter."""
    names = model.active_adapters  # a method in transformers' own models
    name = (names() if callable(names) else names)[0]
    own = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    saved, needed = (storage.shapes({k.removeprefix(PREFIX): v for k, v in side.items()}) for side in (tensors, own))
    host = {key.removeprefix(PREFIX) for key in model.state_dict()} - needed.keys()  # embeddings may be saved too
    if problem := storage.mismatch({key: shape for key, shape in saved.items() if key not in host}, needed):
        raise ValueError(f"{source} holds another adapter: {problem}. Build the model with PeftModel.from_pretrained.")
    set_peft_model_state_dict(model, tensors, adapter_name=name)


class AdaptedAttachment(Attachment, AuxiliaryTrainingWrapper):
    """An attachment with the interface of peft's `modules_to_save`. All of a model's adapters share its block."""

    __getattr__ = nn.Module.__getattr__

    _adapters: frozenset[str] = frozenset()
    _active_adapter = ()
    _loaded_from: str | None = None
    _loading: str | None = None

    @property
    def disable_adapters(self) -> bool:
        return not self.enabled

    def enable_adapters(self, enabled: bool) -> None:
        self.enabled = enabled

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
        return {}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        adapter, self._loading = self._loading, None
        pairs = [(state_dict[prefix + key], own) for key, own in self.named_parameters() if prefix + key in state_dict]
        if adapter and pairs:
            if self._loaded_from not in (None, adapter) and not all(torch.equal(a.to(b), b) for a, b in pairs):
                raise RuntimeError(
                    f"The adapters {self._loaded_from!r} and {adapter!r} were saved with different attention, and a "
                    "model has one attnzoo block a site. Load each adapter into a model of its own."
                )
            self._loaded_from = self._loaded_from or adapter
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def unload_and_optionally_merge_module(self, *args: Any, **kwargs: Any) -> nn.Module:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return object.__new__, (Attachment,), self.__getstate__()  # so that a merged model opens without peft
