import copy
import json
import math

import pytest
import torch
from torch import nn

import treadle
from treadle import Engine, OptimOptions, Output
from treadle.engine import offload
from treadle.engine.optim.learning_rate import learning_rate


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3, bias=False))


def squares(model, batch):
    return model(batch).square().sum()


def engine_for(model, step=squares, **optim):
    return Engine(model, step, optim=OptimOptions(schedule="constant", **optim), device="cpu", precision="float32")


def batch(seed=0):
    return torch.randn(5, 4, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(
    ("schedule", "floor", "expected"),
    [
        ("constant", None, [1, 1, 1, 1]),
        ("linear", None, [1, 0.5, 0, 0]),
        ("linear", 0.2, [1, 0.6, 0.2, 0.2]),
        ("cosine", None, [1, 0.55, 0.1, 0.1]),
        ("exponential", 0.25, [1, 0.5, 0.25, 0.25]),
        ("wsd", None, [1, 5 / 7, 0, 0]),
    ],
)
def test_schedules_warm_up_then_fall_to_their_floor(schedule, floor, expected):
    options = OptimOptions(lr=1.0, schedule=schedule, warmup_steps=4, decay_steps=14, floor=floor, wsd_share=0.5)
    assert [learning_rate(options, n) for n in (0, 1, 3, 4, 9, 14, 99)] == pytest.approx([0.25, 0.5, 1, *expected])


@pytest.mark.parametrize(("name", "optimizer_class"), [("adamw", torch.optim.AdamW), ("sgd", torch.optim.SGD)])
def test_updates_equal_torchs_own_with_clipping_and_groups(name, optimizer_class):
    ours = network()
    theirs = network()
    engine = engine_for(
        ours, name=name, lr=0.1, weight_decay=0.3, clip_norm=0.5, lr_scale={"3": 0.5}, no_decay="3.w*", freeze="0.bias"
    )
    theirs[0].bias.requires_grad_(False)
    groups = [
        {"params": [theirs[0].weight], "weight_decay": 0.3},
        {"params": list(theirs[1].parameters()), "weight_decay": 0},
        {"params": [theirs[3].weight], "weight_decay": 0, "lr": 0.05},
    ]
    optimizer = optimizer_class(groups, lr=0.1)
    for seed in range(3):
        engine.run(batch(seed))
        update = engine.step()
        squares(theirs, batch(seed)).backward()
        assert update.grad_norms["model"] == pytest.approx(nn.utils.clip_grad_norm_(theirs.parameters(), 0.5).item())
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_muon_follows_torchs_within_its_bfloat16_rounding_and_leaves_embeddings_to_adamw():
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 12, bias=False), nn.Linear(12, 8, bias=False))
    theirs = copy.deepcopy(ours)
    start = copy.deepcopy(ours)
    engine = engine_for(ours, name="muon", lr=0.01, clip_norm=0)
    muon = torch.optim.Muon(theirs[1:].parameters(), lr=0.01, weight_decay=0, adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW(theirs[0].parameters(), lr=0.01, weight_decay=0)
    for _ in range(2):
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            other.grad = torch.randn_like(other)
            mine.grad = other.grad.clone()
        engine.step()
        muon.step()
        adamw.step()
    torch.testing.assert_close(ours[0].weight, theirs[0].weight)
    for layer in (1, 2):
        difference = (ours[layer].weight - theirs[layer].weight).norm()
        movement = (theirs[layer].weight - start[layer].weight).norm()
        assert difference < 0.05 * movement


def train_step(engine, data):
    engine.run(data)
    return engine.step()


def test_a_skipped_step_leaves_no_trace():
    optim = OptimOptions(schedule="linear", decay_steps=4)
    skipping = Engine(network(), squares, optim=optim, device="cpu")
    undisturbed = Engine(network(), squares, optim=optim, device="cpu")
    skipping.run(batch(1))
    skipping.run(batch() * math.nan)
    assert skipping.step().skipped
    assert train_step(skipping, batch(2)) == train_step(undisturbed, batch(2))
    states = [engine.models["model"].state_dict() for engine in (skipping, undisturbed)]
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_an_infinite_loss_with_a_finite_gradient_is_skipped_too():
    engine = engine_for(network(), lambda model, data: squares(model, data) + math.inf)
    engine.run(batch())
    assert engine.step().skipped


def test_float16_lowers_its_scale_until_the_gradient_fits_and_saves_it():
    engine = Engine(
        nn.Linear(4, 3), lambda model, data: model(data).float().square().sum(), device="cpu", precision="float16"
    )
    skips = [train_step(engine, batch()).skipped for _ in range(8)]
    assert skips[0] and not skips[-1]
    assert engine.state_dict()["loss_scale"]["value"] == 65536 / 2 ** sum(skips)


def test_by_hand_it_gives_outputs_labels_and_both_losses_under_a_schedule_of_ones_own():
    def step(model, rows):
        return Output(model(rows).sum(), aux_loss=model.weight.sum(), outputs=model(rows), labels=len(rows))

    def all_forwards_first(micro_batches, forward, backward):
        outputs = [forward(micro_batch) for micro_batch in micro_batches]
        if backward:
            for output in outputs:
                backward(output)
        return outputs

    model = nn.Linear(4, 1)
    engine = Engine(
        model, step, split=lambda rows: rows.split(3), schedule=all_forwards_first, device="cpu", precision="float32"
    )
    engine.eval()
    totals = engine.run(batch(), forward_only=True)
    assert json.loads(str(engine))["models"]["model"] == {"parameters": 5, "trained": 5, "mode": "eval"}
    assert (totals.labels, model.weight.grad) == ([3, 2], None)
    torch.testing.assert_close(torch.cat(totals.outputs), model(batch()))
    assert (totals.loss, totals.aux_loss) == pytest.approx((model(batch()).sum().item(), 2 * model.weight.sum().item()))
    engine.train()
    engine.run(batch())
    torch.testing.assert_close(model.weight.grad[0], batch().sum(0) + 2)
    engine.zero_grad()
    assert model.weight.grad is None


@pytest.mark.parametrize(
    ("settings", "step", "message"),
    [
        ({"freeze": "nothing"}, squares, "no parameter matches 'nothing'"),
        ({}, lambda model, data: model(data), "shape"),
        ({}, lambda model, data: 1.0, "returned a float"),
    ],
)
def test_mistakes_are_named(settings, step, message):
    with pytest.raises(treadle.InputError, match=message):
        engine_for(network(), step, **settings).run(batch())


@pytest.mark.parametrize(
    ("name", "momentum"), [("adamw", None), ("adamw8bit", None), ("muon", None), ("sgd", None), ("sgd", 0.9)]
)
def test_the_memory_reserved_for_the_first_update_is_what_its_moments_take(name, momentum):
    engine = engine_for(nn.Linear(4, 3, bias=False), name=name, momentum=momentum)
    optimizer = engine.optimizers["model"]
    optimizer.reserve_state_memory()
    reserved = sum(tensor.nbytes for tensor in optimizer._reserved_memory)
    engine.release_reserved_memory()
    assert not optimizer._reserved_memory

    train_step(engine, batch())
    state = optimizer.state_dict().get("weight", {})
    assert reserved == sum(tensor.nbytes for tensor in state.values() if tensor.shape == (3, 4))


def test_offloading_moves_out_what_a_phase_does_not_use_but_not_what_it_shares(monkeypatch):
    shared = nn.Linear(4, 4).requires_grad_(False)
    models = {
        "policy": nn.Sequential(shared, nn.Linear(4, 1)),
        "frozen": nn.Sequential(shared, nn.Linear(4, 1)).requires_grad_(False),
    }
    engine = Engine(models, lambda models, data: squares(models["policy"], data), device="cpu")
    train_step(engine, batch())
    engine.device = torch.device("meta")  # This stands for an accelerator.
    places = {}
    monkeypatch.setattr(offload, "_move", lambda tensor, device: places.update({id(tensor): device.type}))
    moment = engine.optimizers["policy"].state_dict()["1.weight"]["exp_avg"]
    watched = (shared.weight, models["policy"][1].weight, models["frozen"][1].weight, moment)
    phases = offload.Offload(engine, enabled=True)
    phases.for_generation("frozen")
    assert [places[id(tensor)] for tensor in watched] == ["meta", "cpu", "meta", "cpu"]
    phases.for_training()
    assert [places[id(tensor)] for tensor in watched] == ["meta", "meta", "cpu", "meta"]
    engine.device = torch.device("cpu", 0)  # where the trained tensors really are
    monkeypatch.setattr(offload, "_move", lambda tensor, device: places.update({id(tensor): device == engine.device}))
    phases.for_scoring("frozen")
    assert all(places[id(tensor)] for tensor in watched)
