"""The layout never changes the result: every way to run a batch gives the plain loop's gradient."""

import copy
from dataclasses import replace

import pytest
import torch

from treadle import notices
from treadle.data.sample import Example
from treadle.engine.engine import Engine
from treadle.model.attention import reference as plain_attention
from treadle.model.forward.capabilities import ALL
from treadle.model.forward.micro_batcher import MicroBatcher, ObjectiveBatch, read_scores
from treadle.model.fused import blocks
from treadle.model.head import chunked as head
from treadle.model.loading.lora import add_lora
from treadle.model.objective import TokenBatch
from treadle.model.options import LoraOptions
from treadle.model.preparing.capability_probe import capabilities_of
from treadle.model.preparing.checkpointing import checkpoint_activations
from treadle.model.preparing.fusing import fuse_layers, fused_forwards
from treadle.model.preparing.prepare import Preparation, prepare_model
from treadle.model.replacing import changes_of
from treadle.tasks.sft import CrossEntropy

import reference
import tiny
from prepared import logprob_model

CPU = torch.device("cpu")


class Coupled:
    """Not linear in a sample's log-probs, so no token's weight is known before the whole sample has run."""

    unit = "sample"

    def loss(self, scores, batch):
        return scores.by_sample(scores.values)[1].square().sum(), {}


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(head, "ROWS", 16)
    monkeypatch.setattr(plain_attention, "CPU_TILE", 8)


def engine_for(model, budget, **settings):
    models = {"policy": logprob_model(model, capabilities_of(model, CPU))}
    scoring = MicroBatcher(models, budget)
    return Engine(models, scoring.forward, split=scoring.split, device="cpu", **{"precision": "float32", **settings})


def with_lora(model):
    add_lora(model, LoraOptions(rank=2))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.1)
    return model


def plain_loss(model, batch):
    return -sum(reference.logprobs(model, sample).sum() for sample in batch.samples) / batch.token_count


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("kind", [*tiny.FAST, *tiny.PLAIN])
def test_any_micro_batch_size_gives_the_plain_loops_gradient(kind, lora):
    assert_plain_loops_gradient(kind, lora)


@pytest.mark.parametrize(("kind", "lora"), [("llama", False), ("qwen3", True), ("gemma3_text", False)])
def test_so_does_a_machine_without_the_kernels(no_kernels, kind, lora):
    assert_plain_loops_gradient(kind, lora)


def assert_plain_loops_gradient(kind, lora):
    model = tiny.model(kind)
    if lora:
        with_lora(model)
    can = capabilities_of(model, CPU)
    assert (can.chunks, can.head) == (kind != "bloom", kind != "hyperclovax")
    batch = TokenBatch.of(reference.chats())
    coupled = sum(reference.logprobs(model, sample).sum().square() for sample in batch.samples)
    for objective, loss in ((Coupled(), coupled), (CrossEntropy(), plain_loss(model, batch))):
        expected = reference.gradient(model, loss)
        ours = copy.deepcopy(model)
        fuse_layers(ours, CPU)
        for budget in (7, 30, 1000):
            totals = engine_for(ours, budget).run(ObjectiveBatch(batch, {"policy": objective}))
            assert totals.loss == pytest.approx(loss.item(), rel=1e-5)
            assert reference.relative_error(reference.gradient(ours), expected) < 1e-4


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2", "bloom"])
def test_activation_checkpointing_keeps_the_gradient(kind):
    model, batch = tiny.model(kind), TokenBatch.of(reference.chats())
    expected = reference.gradient(model, plain_loss(model, batch))
    checkpoint_activations(model)
    fuse_layers(model, CPU)
    for budget in (9, 1000):
        engine_for(model, budget).run(ObjectiveBatch(batch, {"policy": CrossEntropy()}))
        assert reference.relative_error(reference.gradient(model), expected) < 1e-4


@pytest.mark.parametrize("budget", [1, 7, 1000])
def test_forward_only_scores_come_back_in_the_batchs_order(budget):
    model, examples = tiny.model("gemma3_text"), reference.chats()
    expected = torch.cat([reference.logprobs(model, example.samples[0]) for example in examples])
    torch.testing.assert_close(read_scores(engine_for(model, budget), "policy", examples), expected, atol=1e-4, rtol=0)
    assert all(weight.grad is None for weight in model.parameters())


def test_a_chunk_that_is_computed_again_has_the_dropout_it_had_before():
    """Then the gradient is that of the reported loss, which a finite difference shows."""
    model = tiny.model("gpt2", attn_pdrop=0.2, resid_pdrop=0.2)
    engine, job = engine_for(model, 8), ObjectiveBatch(TokenBatch.of(reference.chats()[2:3]), {"policy": Coupled()})

    def loss(shift):
        torch.nn.utils.vector_to_parameters(start + shift, model.parameters())
        torch.manual_seed(1)
        return engine.run(job).loss

    start = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    loss(0)
    gradient = reference.gradient(model)
    step = 1e-3 * gradient / gradient.norm()
    assert (loss(step) - loss(-step)) / 2e-3 == pytest.approx(gradient.norm().item(), rel=5e-3)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("objective", [CrossEntropy(), Coupled()], ids=["token", "sample"])
def test_half_precision_stays_near_the_float32_gradient(precision, objective):
    model, job = tiny.model(), ObjectiveBatch(TokenBatch.of(reference.chats()), {"policy": objective})
    engine_for(model, 1000).run(job)
    expected = reference.gradient(model)
    engine = engine_for(model, 9, precision=precision)
    scale = 4.0 if precision == "float16" else 1.0
    engine.load_state_dict(engine.state_dict() | {"loss_scale": engine.state_dict()["loss_scale"] | {"value": scale}})
    engine.run(job)
    assert reference.relative_error(reference.gradient(model) / scale, expected) < 0.05


@pytest.mark.parametrize("kernels", [True, False], ids=["kernels", "torch"])
def test_a_biased_head_and_a_temperature_give_the_formulas_gradient_and_entropy(request, kernels):
    if not kernels:
        request.getfixturevalue("no_kernels")
    torch.manual_seed(0)
    linear, hidden = torch.nn.Linear(8, 30), torch.randn(40, 8, requires_grad=True)
    targets, weights = torch.randint(30, (40,)), torch.randn(40)
    table = (2 * torch.tanh(linear(hidden) / 2) / 0.7).log_softmax(-1)
    inputs = (hidden, linear.weight, linear.bias)
    expected = torch.autograd.grad((table[range(40), targets] * weights).sum(), inputs)
    ours = head.Head(linear, cap=2.0, temperature=0.7, entropy=True)
    logprobs, entropy = ours.logprobs(hidden, targets)
    torch.testing.assert_close(entropy, -(table.exp() * table).sum(-1))
    fused = ours.loss(hidden, targets, lambda rows, values, _: (values * weights[rows]).sum())
    for loss in (fused, (logprobs * weights).sum()):
        hidden.grad = linear.weight.grad = linear.bias.grad = None
        loss.backward()
        torch.testing.assert_close([each.grad for each in inputs], list(expected))


def test_a_head_that_has_added_to_its_gradient_already_refuses_a_scaled_loss():
    torch.manual_seed(0)
    linear, hidden, targets = torch.nn.Linear(8, 30, bias=False), torch.randn(40, 8), torch.randint(30, (40,))
    (expected,) = torch.autograd.grad(linear(hidden).log_softmax(-1)[range(40), targets].sum(), linear.weight)

    def loss():
        return head.Head(linear).loss(hidden, targets, lambda rows, values, _: values.sum())

    (3 * loss()).backward()
    loss().backward()
    torch.testing.assert_close(linear.weight.grad, 4 * expected)
    with pytest.raises(RuntimeError, match="cannot be scaled"):
        (2 * loss()).backward()


def test_token_counts_add_up():
    batch = TokenBatch.of(reference.chats())
    needed = sum(len(sample.tokens) - 1 for sample in batch.samples)
    distinct = len({tuple(s.tokens[: n + 1]) for s in batch.samples for n in range(len(s.tokens) - 1)})
    whole, cut = (
        engine_for(tiny.model(), size).run(ObjectiveBatch(batch, {"policy": CrossEntropy()})).metrics
        for size in (999, 9)
    )
    assert (whole["computed_tokens"], whole["recomputed_tokens"]) == (distinct, 0)
    assert cut["recomputed_tokens"] > 0
    for counts in (whole, cut):
        assert counts["computed_tokens"] - counts["recomputed_tokens"] + counts["shared_tokens"] == needed


def test_only_norms_and_blocks_that_compute_the_same_are_fused(no_kernels):
    def fused(model):
        fuse_layers(model, CPU)
        return {type(module).__name__ for module in model.modules() if "forward" in vars(module)}

    assert fused(tiny.model()) == {"LlamaRMSNorm", "LlamaMLP"}
    assert fused(tiny.model(hidden_act="gelu")) == {"LlamaRMSNorm"}
    assert fused(tiny.model("gemma2")) == set()


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize("objective", [CrossEntropy(), Coupled()], ids=["token", "sample"])
def test_short_samples_beside_a_long_one_that_is_cut_leave_the_gradient_as_it_is(kind, objective):
    samples = [reference.sample([9], list(range(100, 169))), *(reference.sample([n], [n + 1] * 9) for n in range(3))]
    examples = [Example(number, (one,)) for number, one in enumerate(samples)]
    model, job = tiny.model(kind), ObjectiveBatch(TokenBatch.of(examples), {"policy": objective})
    expected = engine_for(model, 1000).run(job).loss, reference.gradient(model)
    engine = engine_for(model, 30)
    assert any(micro.inputs.chunk.prefill for micro in engine._split(job))
    assert engine.run(job).loss == pytest.approx(expected[0], rel=1e-5)
    assert reference.relative_error(reference.gradient(model), expected[1]) < 1e-4


def norm_that_trains_no_weight(norm, x):
    return norm.weight.detach() * torch.nn.functional.rms_norm(x, x.shape[-1:], eps=norm.variance_epsilon)


def test_a_fused_form_with_the_right_output_and_a_wrong_gradient_is_not_used(monkeypatch):
    monkeypatch.setattr(blocks, "rms_norm", norm_that_trains_no_weight)
    fused = {type(module).__name__ for module in fused_forwards(tiny.model(), CPU)}
    assert "LlamaMLP" in fused and "LlamaRMSNorm" not in fused


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")])
def test_the_same_modules_are_fused_in_every_mode(mode):
    model = tiny.model()
    expected = fused_forwards(model, CPU).keys()
    with mode():
        assert fused_forwards(model, CPU).keys() == expected


def test_a_fault_that_only_a_whole_model_shows_costs_it_only_the_fused_layers(monkeypatch):
    monkeypatch.setattr(blocks, "_add_gradient", lambda weight, output_grad, inputs: None)
    model = tiny.model(rms_norm_eps=7e-6)  # No other test has probed this config.
    with notices.scope():
        paths = prepare_model(model, Preparation(device=CPU))
        [notice] = notices.given()
    assert notice.name == "Fusing layers"
    assert paths.capabilities == replace(ALL, fuses=False)
    assert not any(changes_of(module) for module in model.modules())
