"""A checkpoint of format version 2. Every later release must open it; never write it again."""

from pathlib import Path

import safetensors.torch
import torch

from attnzoo import sr
from attnzoo.sr import checkpoints

HERE = Path(__file__).parent / "sr-v2"


def test_run_of_an_injected_spandrel_network():
    model, state, moments = checkpoints.read(HERE / "injected_safmn.safetensors")
    expected = safetensors.torch.load_file(HERE / "expected.safetensors")
    torch.testing.assert_close(model.eval()(expected["input"]), expected["output"], rtol=1e-4, atol=1e-4)
    assert (state["rules"], sr.Recipe(**state["recipe"]).protocol) == (2, "y")
    assert len(moments) == 3 * len(list(model.parameters()))
