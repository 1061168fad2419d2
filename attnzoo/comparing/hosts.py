"""A fresh model for each trial, with the same host weights whichever block it has."""

import contextlib
import copy
import random
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import nn

from attnzoo.comparing.candidates import Candidate
from attnzoo.injecting import inject
from attnzoo.tracing.shadow import weightless_copy

# Blocks draw from a stream of their own, or their first weights would repeat the host's.
_BLOCK_STREAM = 0x9E3779B9


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed Python's, NumPy's and torch's generators, and put them back afterwards."""
    states = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(range(torch.accelerator.device_count())):
        try:
            random.seed(seed)
            np.random.seed(seed)
            torch.manual_seed(seed)
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


def inject_candidate(host: nn.Module, candidate: Candidate) -> nn.Module:
    assert candidate.block is not None
    return inject(host, candidate.block, **candidate.options)


class Hosts:
    """`build` is called once for a seed, and each trial gets a copy, so what it returns is never changed."""

    def __init__(
        self, build: Callable[[], nn.Module], attach: Callable[[nn.Module, Candidate], nn.Module] = inject_candidate
    ) -> None:
        if isinstance(build, nn.Module) or not callable(build):
            raise TypeError("build must be a function that returns the model, such as `lambda: model`.")
        self._build, self._attach = build, attach
        self._latest: dict[int, nn.Module] = {}

    def plain(self, seed: int = 0) -> nn.Module:
        """The host itself, only to be read."""
        if seed not in self._latest:
            self._latest.clear()
            with seeded(seed):
                host = self._build()
            if not isinstance(host, nn.Module):
                raise TypeError(f"build must return a torch.nn.Module, got {type(host).__name__}.")
            self._latest[seed] = host
        return self._latest[seed]

    def model(self, candidate: Candidate, seed: int = 0, weightless: bool = False) -> nn.Module:
        host = weightless_copy(self.plain(seed)) if weightless else copy.deepcopy(self.plain(seed))
        if candidate.block is None:
            return host
        with seeded(seed ^ _BLOCK_STREAM):
            return self._attach(host, candidate)
