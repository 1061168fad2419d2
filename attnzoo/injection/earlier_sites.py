"""Open a state dict from before attnzoo had all of today's sites.

Such weights fill only the sites that were found then. The blocks at the others are taken out again,
which leaves the model that was saved.
"""

import warnings
from typing import Protocol

from torch import nn

from attnzoo.injection.attachment import Saved, attachments
from attnzoo.injection.install import uninstall
from attnzoo.utils.messages import first_few


class _Incompatible(Protocol):
    missing_keys: list[str]


def expect_earlier_weights(host: nn.Module) -> None:
    """For a host that has both kinds of site."""
    host.register_load_state_dict_post_hook(drop_new_sites)


def drop_new_sites(host: nn.Module, incompatible: _Incompatible) -> None:
    """Runs after `load_state_dict`, before it reports missing keys."""
    found = {attachment: attachment.__dict__.pop("last_load", None) for _, _, attachment in attachments(host)}
    loads = {attachment: load for attachment, load in found.items() if load is not None}
    new = {attachment: load.prefix for attachment, load in loads.items() if attachment.is_new}
    earlier = [attachment for attachment, load in loads.items() if load.saved is Saved.EARLIER]
    if not new or not earlier or any(loads[attachment].saved is not Saved.ABSENT for attachment in new):
        return
    warnings.warn(
        f"These weights are from an earlier attnzoo, which had no site at {first_few(a.place.path for a in new)}. "
        f"The {len(new)} blocks there were ejected, so the model is the one that was saved.",
        stacklevel=2,
    )
    incompatible.missing_keys[:] = [key for key in incompatible.missing_keys if not key.startswith(tuple(new.values()))]
    for attachment in earlier:
        attachment.recipe["earlier_sites"] = True
    uninstall(host, new)
