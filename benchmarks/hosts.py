"""Inject into many real networks, and run each one to see that nothing is silently wrong.

python -m benchmarks.hosts labelled HOSTS.json    # networks whose residual additions were counted
python -m benchmarks.hosts listed HOSTS.json      # networks with their inputs' shapes
python -m benchmarks.hosts timm                   # a small model of each timm family
python -m benchmarks.hosts spandrel               # each spandrel architecture
"""

import argparse
import collections
import copy
import importlib
import inspect
import json
import re
import warnings
from pathlib import Path

import torch

import attnzoo
from attnzoo.injection.probe import Probe
from attnzoo.injection.residuals import find_residuals
from attnzoo.tracing.inputs import guess_inputs
from tests.helpers import check_host, tensors_of


def build_listed(host):
    """Runs the file's code."""
    return eval(host["build"], {name.split(".")[0]: __import__(name) for name in host["imports"]})


def listed_input(shape):
    """A shape, "long:1,5" for token ids, a list of shapes, or None."""
    if isinstance(shape, str):
        return torch.ones([int(size) for size in shape.removeprefix("long:").split(",")], dtype=torch.long)
    return shape and ([listed_input(each) for each in shape] if isinstance(shape[0], list) else torch.rand(shape))


def check_labelled(host):
    """Run the host's checks; count its (channels-first, other, outer) additions."""
    model = build_listed(host)
    sites = attnzoo.find_sites(model)
    assert not [site for site in sites if site.skipped]
    # Labels give the layout at the addition; `Site.layout` is that of the tensor that the block gets.
    residuals = find_residuals(Probe(model, None).graph)
    assert [site.outer for site in sites] == [bool(residual.inner) for residual in residuals]
    inner = [(site, residual.total) for site, residual in zip(sites, residuals, strict=True) if not site.outer]
    first = sum(total.channel_axis == 1 and len(total.shape) == len(site.layout) > 3 for site, total in inner)
    if sites:
        args = (torch.rand(host["input_shape"]), *host.get("extra_args", []))
        assert check_host(model, args, "se") == len(inner)
        if layouts := {site.layout for site in attnzoo.find_sites(model, "cbam") if site.skipped is None}:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", attnzoo.SkippedSitesWarning)
                # A head that reads the class token ignores the last layer's patches.
                check_host(model, args, "cbam", once="NLC" not in layouts)
    return first, len(inner) - first, len(sites) - len(inner)


def timm_families():
    import timm

    small = "atto zepto femto pico nano xxs tiny _t xs b0 small _s 18 base"
    for family in timm.list_modules():
        if names := timm.list_models(module=family, exclude_filters="test_*"):
            name = next((name for word in small.split() for name in names if word in name), names[0])
            yield name, lambda name=name: timm.create_model(name), None


def spandrel_architectures():
    import spandrel

    needed = {"num_in_ch": 3, "num_out_ch": 3, "in_nc": 3, "out_nc": 3, "scale": 2, "upscale": 2, "n_colors": 3}
    needed |= {"dim": 16, "image_size": 128, "input_image_size": 32}
    # Some defaults do not fit together, or leave the network out of the forward pass.
    windowed = {"window_size": 8, "upsampler": "pixelshuffle", "upscale": 2, "depths": [2, 2], "num_heads": [6, 6]}
    special = dict.fromkeys(["DRCT", "HAT", "Swin2SR", "SwinIR"], windowed)
    special["AuraSR"] = {"style_network": {"dim_in": 16, "dim_out": 16, "depth": 1}}
    special["LaMa"] = {"in_nc": 4}
    special["RCAN"] = {"n_resgroups": 2, "n_resblocks": 4}  # at full depth, random weights overflow
    packages = {type(entry.architecture).__module__ for entry in spandrel.MAIN_REGISTRY}
    for package in map(importlib.import_module, sorted(packages)):
        for name in package.__all__:
            network = getattr(package, name)
            if inspect.isclass(network) and issubclass(network, torch.nn.Module):
                parameters = inspect.signature(network).parameters.values()
                options = {p.name: needed[p.name] for p in parameters if p.default is p.empty and p.name in needed}
                options |= special.get(name, {})
                yield name, lambda network=network, options=options: network(**options), None


def real_input(model):
    """The smallest input that the model runs on, for the real run."""
    guesses = list(guess_inputs(model, batch=1))
    small = [guess.map(lambda x: x[..., :64, :64] if x.ndim == 4 else x) for guess in guesses]
    for guess in [*small, *guesses]:
        args = tuple(torch.rand(tensor.shape) for tensor in guess.args)
        try:
            with torch.no_grad():
                model.eval()(*args)
        except Exception:  # the next guess may do
            continue
        return args
    raise AssertionError("found no real input")


def sweep(hosts):
    outcomes = collections.Counter()
    print("| Network | `se` | `cbam`, `rema` | Layouts | Skipped | Outcome |\n| --- | ---: | ---: | --- | ---: | --- |")
    for name, build, args in hosts:
        try:
            outcome, cells = try_host(build().eval(), args)
        except Exception as error:
            outcome, cells = "FAILED", [repr(error)[:200], "", "", ""]
        outcomes[outcome] += 1
        print(f"| `{name}` | {' | '.join(map(str, cells))} | {outcome} |", flush=True)
    print(dict(outcomes))


def try_host(model, args):
    example = args  # None has the input guessed
    pooling, spatial = (attnzoo.find_sites(model, block, example_input=example) for block in ("se", "cbam"))
    if not pooling:
        return "no residuals", [0, 0, "", ""]
    args = args or real_input(model)
    taking = [site for site in spatial if site.reason is None]
    layouts = ", ".join(sorted({site.layout for site in taking}))
    skipped = sum(site.reason is not None and not site.reason.is_by_choice for site in spatial)
    cells = [sum(site.reason is None for site in pooling), len(taking), layouts, skipped or ""]
    check_host(model, args, "cbam" if taking else "se", once=False, example_input=example)
    if not taking:
        return "no grid", cells
    return "exact" if starts_exactly(model, args, example) else "within rounding", cells


@torch.no_grad()
def starts_exactly(model, args, example):
    """Whether CBAM and REMA leave every bit of the output."""

    def run():
        torch.manual_seed(0)  # some hosts add noise
        return tensors_of(model(*copy.deepcopy(args)))

    before, exact = run(), True
    for block in ("cbam", "rema"):
        attnzoo.inject(model, block, R=1 / 16, example_input=example)  # REMA at full width would not fit some
        for got, want in zip(run(), before, strict=True):
            torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5 * want.abs().max().item())
            exact &= torch.equal(got, want)
        attnzoo.eject(model)
    return exact


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", choices=["labelled", "listed", "timm", "spandrel"])
    parser.add_argument("file", nargs="?", type=Path)
    parser.add_argument("--only", default="", help="a regular expression for host names")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    if arguments.source == "labelled":
        for host in json.loads(arguments.file.read_text())["hosts"]:
            if re.search(arguments.only, host["name"]):
                label = (host["channels_first_adds"], host["other_layout_adds"], host["outer_adds"])
                found = check_labelled(host)
                print(f"{host['name']:28} {found} {'ok' if found == label else f'but labelled {label}'}", flush=True)
    else:
        if arguments.source == "listed":
            hosts = (
                (host["name"], lambda host=host: build_listed(host), tuple(map(listed_input, host["input_shapes"])))
                for host in json.loads(arguments.file.read_text())["hosts"]
            )
        else:
            hosts = timm_families() if arguments.source == "timm" else spandrel_architectures()
        sweep(host for host in hosts if re.search(arguments.only, host[0]))
