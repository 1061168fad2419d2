"""What injection costs: finding sites, and running injected blocks against the same ones written in by hand.

python -m benchmarks.injection
"""

import copy
import timeit

import torchvision

import attnzoo
from benchmarks.models import pasted
from tests.helpers import inject_random, tiny_resnet

if __name__ == "__main__":
    hosts = {"ResNet-152": torchvision.models.resnet152(), **{f"{n} blocks": tiny_resnet(8, n) for n in (250, 2000)}}
    for name, host in hosts.items():
        seconds = min(timeit.repeat(lambda host=host: attnzoo.find_sites(host), "gc.enable()", number=1, repeat=3))
        print(f"find_sites, {name}: {seconds:.3f} s")
    for block, shape in (("se", (1, 3, 64, 64)), ("cbam", (1, 3, 224, 224)), ("cbam", (8, 3, 224, 224))):
        injected = inject_random(torchvision.models.resnet18(), block)
        subjects = {"injected": injected, "by hand": pasted(injected, copy.deepcopy)}
        rows = attnzoo.benchmark(subjects, shape, formats="contiguous", seconds=3, rounds=12).rows
        for ours, theirs in zip(rows[::2], rows[1::2], strict=True):
            excess = ours.median_ms / theirs.median_ms - 1
            print(f"ResNet-18 + {block}, {shape}, {ours.mode}: {ours.median_ms:.2f} ms, {excess:+.1%} against by hand")
