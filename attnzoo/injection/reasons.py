"""Why a site gets no block."""

import enum
from dataclasses import dataclass


class Reason(enum.Enum):
    """Why a site gets no block. Each value is its message."""

    EXCLUDED = "excluded"
    ENCLOSES = "it encloses other sites"
    ENCLOSED = "a site around it suits the block better"
    OCCUPIED = "it already has a block"
    RANK = "the block needs a {} map, and this is {}"
    NO_GRID = "its tokens form no grid: {}"
    CAUSAL = "it is causal ({}), and pooling would leak the future"
    NO_MODULE = 'no module returns the branch, so it can only take a block with where="output"'
    NO_RECEIVER = "no module takes the skip, alone or concatenated; pass it through an nn.Identity"
    TAKEN = "{} is needed for another site's block"
    NEVER_CALLED = "it is never called in eval mode"
    NO_TENSOR = "it returns no feature tensor, alone or in a tuple"
    SHARED = "{} is shared with other parts of the model"
    CONTAINER = "{} is a container with its own forward, which a new child could upset"
    UNCLEAR_AXES = "its batch and channel axes are unclear in the shape {}"
    VARYING_CHANNELS = "{} is called with different numbers of channels"

    def __call__(self, *details: object) -> "Obstacle":
        return Obstacle(self, self.value.format(*details))

    @property
    def is_by_choice(self) -> bool:
        """Whether the site was left out on purpose, which needs no warning."""
        return self in (Reason.EXCLUDED, Reason.ENCLOSES, Reason.ENCLOSED)


@dataclass(frozen=True)
class Obstacle:
    """A reason, and its message for one site."""

    reason: Reason
    message: str
