"""A small real comparison, for processes that a test starts."""

import os
import signal
import sys

import torch

import attnzoo
from attnzoo.utils.processes import Processes
from tests.helpers import tiny_resnet


def score(model, seed):
    assert Processes("cpu").count == 1  # or `sr.train` would look for the others here
    if (log := os.environ.get("TRIAL_LOG")) is not None:
        with open(log, "a+") as file:  # noqa: PTH123
            file.seek(0)
            if str(len(file.readlines())) == os.environ.get("KILL_AFTER"):
                os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
            file.write(f"{os.environ.get('RANK')}\n")
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        loss = (model(torch.randn(2, 3, 6, 6)) - 1).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return loss.item()


def run(out):
    options = {"higher_is_better": False, "seconds": 0, "example_input": (1, 3, 6, 6), "device": "cpu"}
    with attnzoo.backend("reference"):
        return attnzoo.compare(tiny_resnet, ["se", "eca"], score=score, out=out, **options)


if __name__ == "__main__":
    run(sys.argv[1]).save(f"{sys.argv[1]}-{os.environ.get('RANK')}.json")
