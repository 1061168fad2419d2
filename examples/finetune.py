"""Add attention to a pretrained classifier, fine-tune it, save it and load it again.

python examples/finetune.py            # on generated pictures of stripes
python examples/finetune.py FOLDER     # on your images, one subfolder a class
"""

import sys
import tempfile
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from torchvision.datasets import ImageFolder

import attnzoo


def stripes(count=320, classes=6):
    """Noisy stripes, whose class is their direction."""
    labels = torch.arange(count) % classes
    angles, steps = (labels * torch.pi / classes).view(-1, 1, 1, 1), torch.arange(64)
    waves = torch.sin((0.3 + torch.rand(count, 1, 1, 1)) * (angles.cos() * steps + angles.sin() * steps[:, None]))
    return torch.utils.data.TensorDataset(waves + 0.5 * torch.randn(count, 3, 64, 64), labels), classes


def accuracy(model, loader):
    with torch.no_grad():
        return torch.cat([model.eval()(x).argmax(1) == y for x, y in loader]).float().mean().item()


if __name__ == "__main__":
    torch.manual_seed(0)
    name = "resnet18.a1_in1k"
    if len(sys.argv) > 1:
        config = timm.data.resolve_data_config(pretrained_cfg=timm.get_pretrained_cfg(name).to_dict())
        data = ImageFolder(sys.argv[1], timm.data.create_transform(**config))
        classes = len(data.classes)
    else:
        data, classes = stripes()
    parts = torch.utils.data.random_split(data, [0.8, 0.2])
    training, held_out = (torch.utils.data.DataLoader(part, batch_size=16, shuffle=True) for part in parts)

    model = timm.create_model(name, pretrained=True, num_classes=classes)
    attnzoo.inject(model, "cbam")  # the model still computes what it did
    attnzoo.freeze_host(model)
    model.get_classifier().requires_grad_(True)
    optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-3)

    print(f"Before: {accuracy(model, held_out):.0%}")
    for _ in range(2):
        for images, labels in training:
            F.cross_entropy(model.train()(images), labels).backward()
            optimiser.step()
            optimiser.zero_grad()
    print(f"After: {accuracy(model, held_out):.0%}")

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tuned.safetensors")
        attnzoo.save(model, path)
        reloaded = attnzoo.load(timm.create_model(name, num_classes=classes), path)
    print(f"Reloaded: {accuracy(reloaded, held_out):.0%}")
