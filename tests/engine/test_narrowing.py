"""A weight's small updates reach the 16-bit matmuls, on every path and in every layout."""

import pytest
import torch

import treadle
from treadle.engine.narrowing import narrowed

import ranks
import runs
import tiny

TYPES = [torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", TYPES)
def test_every_finite_number_of_the_type_stays_as_it_is(dtype):
    numbers = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    numbers = numbers[numbers.isfinite()]
    assert narrowed(numbers.float(), dtype).view(torch.int16).equal(numbers.view(torch.int16))


@pytest.mark.parametrize("dtype", TYPES)
def test_a_number_becomes_one_of_its_two_neighbours(dtype):
    weights = torch.randn(100_000, generator=torch.Generator().manual_seed(0))
    rounded = narrowed(weights, dtype)
    next_beyond = torch.nextafter(rounded, (weights - rounded).sign().to(dtype) * 100)
    assert ((weights - rounded) * (weights - next_beyond) <= 0).all()


@pytest.mark.parametrize(("dtype", "rate"), [(torch.bfloat16, 2e-5), (torch.bfloat16, 5e-6), (torch.float16, 1e-6)])
@pytest.mark.parametrize("scale", [0.02, 0.2])
def test_an_update_far_below_a_step_of_the_type_arrives_whole(dtype, rate, scale):
    generator = torch.Generator().manual_seed(0)
    stored = (scale * torch.randn(1000, 1000, generator=generator)).to(dtype).float()
    update = rate * torch.randn(stored.shape, generator=generator).sign()
    arrived = narrowed(stored + update, dtype).float() - stored
    assert (arrived * update).sum() / update.square().sum() == pytest.approx(1, abs=0.15)


def test_the_result_does_not_depend_on_where_a_number_stands(monkeypatch):
    weights = torch.randn(30, 20, generator=torch.Generator().manual_seed(0))
    whole = narrowed(weights, torch.bfloat16)
    monkeypatch.setattr("treadle.engine.narrowing._CPU_BLOCK", 50)
    assert narrowed(weights.T[3:, 7:], torch.bfloat16).equal(whole.T[3:, 7:])


def twins(folder, kind):
    """Save a float32 model, and one whose layers' matrices are rounded already, so that any cast leaves them alone."""
    paths = tiny.save(folder / "exact", kind), tiny.save(folder / "rounded", kind)
    model = tiny.model(kind)
    for name, weight in model.named_parameters():
        is_in_a_layer = ".layers." in name or ".h." in name
        is_read_directly = name.endswith((".gate.weight", ".conv1d.weight", ".dt_proj.weight", ".A_log"))
        if is_in_a_layer and weight.ndim > 1 and not is_read_directly:
            weight.data = narrowed(weight, torch.bfloat16).float()
    model.save_pretrained(paths[1])
    return paths


def wide(*values):
    return pytest.param(*values, marks=pytest.mark.wide)


def first_step(model, out, **settings):
    return runs.options(treadle.SFT, model, out, steps=1, precision="bfloat16", **settings)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {}),
        ("gpt2", {"activation_checkpointing": True}),
        ("mixtral", {}),
        wide("mamba", {}),
        wide("llama", {"compile": True}),
    ],
)
def test_each_path_rounds_the_layers_so(tmp_path, kind, settings):
    for model in twins(tmp_path, kind):
        treadle.train(first_step(model, f"{model}-run", **settings))
    assert runs.column(tmp_path / "exact-run", "loss") == runs.column(tmp_path / "rounded-run", "loss")


@pytest.mark.parametrize(
    ("kind", "layout"),
    [("llama", {"dp": 2}), wide("llama", {"tp": 2}), wide("llama", {"pp": 2}), wide("mixtral", {"dp": 2, "ep": 2})],
)
def test_each_layout_rounds_the_layers_so(tmp_path, kind, layout):
    both = [first_step(model, f"{model}-run", parallel=layout) for model in twins(tmp_path, kind)]
    ranks.train_all(2, both)
    assert runs.column(tmp_path / "exact-run", "loss") == runs.column(tmp_path / "rounded-run", "loss")
