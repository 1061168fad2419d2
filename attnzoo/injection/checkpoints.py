"""Find the state dict in what other tools save. Nothing in a file is executed."""

import json
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from attnzoo.blocks.records import RECORD
from attnzoo.injection.attachment import CHILD
from attnzoo.injection.backbone import is_attention
from attnzoo.utils import storage
from attnzoo.utils.messages import first_few

RECIPE = f"{CHILD}.{RECORD}"
"""How the key of each site's record ends."""

_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_FILES = (
    *("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"),
    *("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.safetensors.index.json"),
    "diffusion_pytorch_model.bin",
    *_ADAPTER_FILES,
)
_USUAL_ENTRIES = ("state_dict", "model", "model_state_dict")


def weights_file(path: storage.StrPath) -> Path:
    """`path`, or the weights in the folder that `save_pretrained` or a Trainer wrote there."""
    path = Path(path)
    if path.is_file():
        return path
    if not path.is_dir():
        raise FileNotFoundError(f"There is no file {path}.")
    if found := next((path / name for name in _FILES if (path / name).is_file()), None):
        return found
    raise FileNotFoundError(f"{path} holds none of {first_few(_FILES)}. Pass one checkpoint's folder or file.")


def is_adapter(file: Path) -> bool:
    """Whether peft wrote `file`."""
    return file.name in _ADAPTER_FILES


def is_safetensors(file: Path) -> bool:
    """Whether `file` is neither an index of shards nor an archive from `torch.save`."""
    if file.suffix in (".safetensors", ".json"):
        return file.suffix == ".safetensors"
    with file.open("rb") as stream:
        return stream.read(4) != b"PK\x03\x04"


def read(file: Path) -> dict[str, Tensor]:
    """The state dict of an injected model, from one file or from the shards that it lists."""
    if file.suffix != ".json":
        return state_dict_in(_content(file), str(file))
    try:
        shards = sorted(set(json.loads(file.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{file} is not an index of shards ({error!r}). Pass the checkpoint's folder.") from error
    files = [weights_file(file.parent / shard) for shard in shards]
    return state_dict_in({key: value for shard in files for key, value in _content(shard).items()}, str(file))


def attention_in(file: Path) -> dict[str, Tensor]:
    """Only the blocks' tensors of one file or shard."""
    if is_safetensors(file):
        return storage.read_tensors(file, is_attention)
    return {key: value for key, value in _content(file).items() if is_attention(key)}


def state_dict_in(content: object, source: str) -> dict[str, Tensor]:
    """The mapping in a checkpoint that has attention."""
    found = dict(_with_attention(content, ""))
    if not found:
        raise ValueError(
            f"{source} was not saved by attnzoo and holds no state dict with injected attention. "
            "Load plain weights with load_state_dict, and a pickled model with torch.load."
        )
    name = next((name for name in _USUAL_ENTRIES if name in found), next(iter(found)) if len(found) == 1 else None)
    if name is None:
        raise ValueError(
            f"{source} holds several injected models: {first_few(found)}. "
            "Open it with torch.load and pass the one you want to attnzoo.load."
        )
    if not any(key.endswith(RECIPE) for key in found[name]):
        raise ValueError(
            f"{source} does not say how its blocks were injected: attnzoo 0.1 wrote it, or its {RECORD} entries were "
            "left out. Call attnzoo.inject as before, then load_state_dict."
        )
    return found[name]


def _with_attention(content: object, name: str) -> Iterator[tuple[str, dict[str, Tensor]]]:
    if not isinstance(content, Mapping):
        return
    tensors = {key: value for key, value in content.items() if isinstance(key, str) and isinstance(value, Tensor)}
    if any(map(is_attention, tensors)):
        yield name, tensors
        return
    for key, value in content.items():
        yield from _with_attention(value, f"{name}.{key}".lstrip("."))


class _Inert:
    """Stands in for each class or function that a pickle names, such as those of Lightning's hyperparameters."""

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _content(file: Path) -> Any:
    if is_safetensors(file):
        return storage.read_tensors(file)
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
        with torch.serialization.safe_globals([(_Inert, name) for name in names]):
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{file} cannot be read without running code from it. If you trust it, pass "
            "torch.load(path, weights_only=False) to attnzoo.load in place of the path."
        ) from error
    except (RuntimeError, OSError, ValueError, zipfile.BadZipFile) as error:
        raise ValueError(f"{file} is truncated or damaged ({error}). Copy or save it again.") from error
