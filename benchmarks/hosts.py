"""Inject into many real networks, and run each one to see that nothing is silently wrong.

python -m benchmarks.hosts labelled HOSTS.json    # networks whose residual additions were counted
python -m benchmarks.hosts timm                   # a small model of each timm family
python -m benchmarks.hosts spandrel               # each spandrel architecture
"""

import argparse
import collections
import importlib
import inspect
import json
import re
import time
import warnings
from pathlib import Path

import torch

import attnzoo
from attnzoo.injection.probe import Probe
from attnzoo.injection.residuals import find_residuals
from attnzoo.tracing.inputs import guess_inputs
from tests.helpers import check_host


def check_labelled(host):
    """Run the host's checks; count its (channels-first, other, outer) additions. Runs the file's code."""
    packages = {name.split(".")[0]: __import__(name) for name in host["imports"]}
    model = eval(host["build"], packages)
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
        if any(site.skipped is None for site in attnzoo.find_sites(model, "cbam")):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", attnzoo.SkippedSitesWarning)
                check_host(model, args, "cbam")
    return first, len(inner) - first, len(sites) - len(inner)


def timm_families():
    import timm

    small = "atto zepto femto pico nano xxs tiny _t xs b0 small _s 18 base"
    for family in timm.list_modules():
        if names := timm.list_models(module=family, exclude_filters="test_*"):
            name = next((name for word in small.split() for name in names if word in name), names[0])
            yield name, lambda name=name: timm.create_model(name)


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
                yield name, lambda network=network, options=options: network(**options)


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
    for name, build in hosts:
        began = time.perf_counter()
        try:
            model = build()
        except Exception as error:
            outcome, detail = "not built", repr(error)
        else:
            outcome, detail = try_host(model)
        outcomes[outcome] += 1
        print(f"{name:36} {outcome:12} {time.perf_counter() - began:4.0f} s  {detail[:200]}", flush=True)
    print(dict(outcomes))


def try_host(model):
    try:
        sites = attnzoo.find_sites(model, "se")
        if not sites:
            return "no residuals", ""
        spatial = sum(site.skipped is None for site in attnzoo.find_sites(model, "cbam"))
        if all(site.skipped for site in sites):
            return "clear error", sites[0].skipped
    except ValueError as error:
        return "clear error", str(error)
    try:
        blocks = check_host(model, real_input(model), "se", once=False)
    except Exception as error:
        return "WRONG", repr(error)
    layouts = " ".join(sorted({site.layout for site in sites if not site.skipped}))
    skipped = collections.Counter(site.skipped for site in sites if site.skipped and not site.outer)
    return "ok", f"se={blocks} cbam={spatial} {layouts} {dict(skipped) or ''}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", choices=["labelled", "timm", "spandrel"])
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
        hosts = timm_families() if arguments.source == "timm" else spandrel_architectures()
        sweep((name, build) for name, build in hosts if re.search(arguments.only, name))
