import pytest
import torch

import attnzoo
from attnzoo import sr
from examples import paper_tables
from tests.helpers import BLOCKS, randomise


def test_rema_srnet_meets_the_papers_26_sizes():
    errors = [abs(ours / paper - 1) for *_, paper, ours in paper_tables.rema_sizes()]
    assert len(errors) == 26 and max(errors) < 0.01


def test_gran_meets_the_papers_five_sizes():
    sizes = [round(paper_tables.size(model) / 1e6, 2) for _, _, model in paper_tables.gran_models()]
    assert sizes == [22.89, 2.21, 2.24, 2.07, 2.04]


@pytest.mark.parametrize("scale", [2, 3, 4, 8])
@pytest.mark.parametrize("name", sr.list_models())
def test_any_size_at_any_scale(name, scale):
    model = sr.create_model(name, scale=scale, small=True)
    for shape in [(2, 3, 7, 10), (1, 3, 1, 1)]:
        result = model(torch.rand(shape))
        assert result.shape == (shape[0], 3, scale * shape[2], scale * shape[3])
    result.sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert attnzoo.profile(model).uncounted == {}


@pytest.mark.parametrize("block", [*BLOCKS, None, "timm:se"])
@pytest.mark.parametrize("name", ["rema_srnet", "gran", "unet_sr"])
def test_any_block_and_its_checkpoint(name, block, tmp_path):
    model, x = randomise(sr.create_model(name, scale=2, small=True, attention=block)).eval(), torch.rand(1, 3, 6, 5)
    sr.save_model(model, tmp_path / "a")
    assert torch.equal(sr.load_model(tmp_path / "a")(x), model(x))


def test_rema_gets_the_networks_scale_and_the_tail_gets_two():
    model = sr.create_model("rema_srnet", scale=8, small=True)
    assert [module.scale for module in model.modules() if isinstance(module, attnzoo.RSAM)] == [8, 8, 2, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": 5}, "scale must be one of"),
        ({"chanels": 8}, "Did you mean 'channels'"),
        ({"attention": None, "R": 2}, "with no attention"),
        ({"scale": 2, "tail_attention": True}, "only one"),
        ({"blocks": 0}, "at least 1"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sr.create_model("rema_srnet", **options)


def test_each_kind_of_file_names_its_loader(tmp_path):
    model = sr.create_model("tiny_sr", small=True, attention=None)
    sr.save_model(model, tmp_path / "network")
    with pytest.raises(ValueError, match="load_model"):
        attnzoo.load(model, tmp_path / "network")
    attnzoo.save(attnzoo.inject(model, "se"), tmp_path / "injected")
    with pytest.raises(ValueError, match=r"attnzoo\.load"):
        sr.load_model(tmp_path / "injected")


def test_every_ablation_takes_a_step(own_registry):
    from examples.ablations import ABLATIONS

    assert {name.partition("-")[0] for name in ABLATIONS} == {*(f"rema{table}" for table in range(2, 9)), "gran3"}
    for network, options in ABLATIONS.values():
        narrowed = {"channels": 6} | ({"depth": 1} if network == "unet_sr" else {"blocks": 1})
        model = sr.create_model(network, **options | narrowed)
        model(torch.rand(1, 3, 5, 4)).sum().backward()
        assert all(parameter.grad is not None for parameter in model.parameters()), options
