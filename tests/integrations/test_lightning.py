import argparse
import subprocess
import sys

import pytest
import torch

import attnzoo
from tests.helpers import inject_random, tiny_resnet
from tests.integrations.recipes import run_recipe

lightning = pytest.importorskip("lightning")

X = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))

REOPEN = """
import sys, torch, attnzoo
from tests.helpers import tiny_resnet
x, want = torch.load(sys.argv[2])
torch.testing.assert_close(attnzoo.load(tiny_resnet(), sys.argv[1])(x), want)
"""


class Task(lightning.LightningModule):
    def __init__(self, settings, block=None):
        super().__init__()
        self.save_hyperparameters()
        self.net = inject_random(tiny_resnet(), block, scale=3) if block else tiny_resnet()
        self.loss = torch.nn.CrossEntropyLoss(torch.ones(4))

    def training_step(self, x):
        return self.loss(self.net(x), torch.zeros(2, 8, 8, dtype=torch.long))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


@pytest.mark.filterwarnings("ignore")
def test_checkpoint(tmp_path):
    settings = argparse.Namespace(folder=tmp_path)  # torch.load refuses both classes
    task = Task(settings, "rema").train()
    trainer = lightning.Trainer(max_steps=2, accelerator="cpu", logger=False, default_root_dir=tmp_path)
    trainer.fit(task, torch.utils.data.DataLoader(X, 2))
    path, want = trainer.checkpoint_callback.best_model_path, task.eval().net(X)
    torch.testing.assert_close(attnzoo.load(Task(settings), path).net(X), want)
    torch.testing.assert_close(Task.load_from_checkpoint(path, weights_only=False).net(X), want)
    reopened = run_recipe("Lightning", path=path, build_network=tiny_resnet)["network"]
    torch.testing.assert_close(reopened(X), want)
    torch.save((X, want), tmp_path / "expected.pt")
    subprocess.run([sys.executable, "-c", REOPEN, path, tmp_path / "expected.pt"], check=True)
