"""What a saved config says to a process without attnzoo, which would otherwise load the host alone.

The notice goes into a field that the library checks, and quotes in its error.
"""

import contextvars
from typing import Any

from torch import nn

from attnzoo.injection.attachment import attachments
from attnzoo.integrations.patching import Original

NOTICE = (
    "This checkpoint has attention blocks from attnzoo. Run `import attnzoo` before loading it, "
    "or call attnzoo.load(model, folder)"
)

is_due = contextvars.ContextVar("is_due", default=False)
"""Whether the config that is being written belongs to a model with attention."""


def save_pretrained(original: Original, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Wraps a library's method of that name."""
    token = is_due.set(any(attachments(model)))
    try:
        return original(model, *args, **kwargs)
    finally:
        is_due.reset(token)


def cannot_restore(source: str, model: nn.Module) -> ValueError:
    """The error for a checkpoint whose blocks would otherwise be dropped."""
    return ValueError(
        f"{source} has attention that from_pretrained cannot put into {type(model).__name__}. Build the host as it "
        "was when saved, and call attnzoo.load on it. For a folder from attnzoo 0.1, inject as before and call "
        "load_state_dict."
    )
