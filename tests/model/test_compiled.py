"""What a CPU can check of compiled layers: the graph is captured as on a GPU, and then run without making kernels."""

from contextlib import nullcontext
from functools import cache

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention import flex_attention

from treadle import fallbacks, notices
from treadle.data.sample import Example
from treadle.engine.engine import Engine
from treadle.model import compiler
from treadle.model.attention import flex, flex_probe
from treadle.model.attention.forest import ForestAttention
from treadle.model.compiled import layers as compiled
from treadle.model.compiled.check import check_module
from treadle.model.forward.capabilities import NONE
from treadle.model.forward.micro_batcher import MicroBatcher, ObjectiveBatch
from treadle.model.head import softmax
from treadle.model.objective import TokenBatch
from treadle.model.preparing.checkpointing import checkpoint_activations
from treadle.tasks.sft import CrossEntropy

import reference
import tiny
from prepared import logprob_model


@pytest.fixture
def graphs(monkeypatch):
    counter = CompileCounterWithBackend("aot_eager")
    settings = {"backend": counter, "dynamic": True, "fullgraph": True}
    monkeypatch.setattr(compiler, "_compile", cache(lambda function: torch.compile(function, **settings)))
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *tensors: None)  # it refuses gradients on a CPU
    torch._dynamo.reset()
    with notices.scope():
        yield counter


def examples(*lengths):
    tokens = torch.randint(256, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(lengths[0]))
    samples = [reference.sample([7] * 20, row[:length].tolist()) for row, length in zip(tokens, lengths, strict=True)]
    return [Example(number, (sample,)) for number, sample in enumerate(samples)]


def gradient(module, batch, budget=1000):
    models = {"policy": module}
    batcher = MicroBatcher(models, budget)
    engine = Engine(models, batcher.forward, split=batcher.split, device="cpu", precision="float32")
    engine.run(ObjectiveBatch(TokenBatch.of(batch), {"policy": CrossEntropy()}))
    return reference.gradient(module.model)


def test_one_graph_serves_every_layer_and_forest(graphs):
    plain = logprob_model(tiny.model(num_hidden_layers=3), capabilities=NONE)
    ours = logprob_model(tiny.model(num_hidden_layers=3), flex=True, compiled=True)
    checkpoint_activations(ours.model)
    counts = []
    with fallbacks.recording_paths() as paths:
        for batch in (examples(90, 70), examples(12, 200, 100), examples(150), examples(64, 32, 48, 300)):
            assert reference.relative_error(gradient(ours, batch), gradient(plain, batch)) < 1e-5
            counts.append(graphs.frame_count)
    assert paths >= {compiled.PATH, flex.PATH, softmax.PATH} and not notices.given()
    # The layer and the softmax. Where transformers' `kernels` package is installed, its first call costs one more.
    assert counts == [counts[0]] * 4 and counts[0] <= 3


def test_a_compiled_layer_that_differs_from_the_stock_one_is_given_up_aloud(monkeypatch):
    def wrong(function):
        return lambda layer, hidden, *args, **kwargs: hidden * 1.5

    monkeypatch.setattr(compiler, "_compile", wrong)
    plain, ours = logprob_model(tiny.model(), capabilities=NONE), logprob_model(tiny.model(), flex=True)
    compiled.compile_layers(ours.model)
    ours.paths.flex.kernel.failure, batch = "it has no part in this", examples(90, 70)
    with notices.scope(), fallbacks.recording_paths() as paths:
        assert reference.relative_error(gradient(ours, batch), gradient(plain, batch)) < 1e-5
        [notice] = notices.given()
    assert notice.name == compiled.PATH and "other results" in notice.message and compiled.PATH not in paths


@pytest.mark.parametrize(("cap", "temperature"), [(None, 1.0), (3.0, 0.7)])
def test_both_forms_of_the_softmax_give_autograds_results(no_kernels, cap, temperature):
    generator = torch.Generator().manual_seed(0)
    logits, bias = (4 * torch.randn(shape, generator=generator) for shape in ((5, 11), (11,)))
    targets, leaf = torch.arange(5)[:, None], logits.clone().requires_grad_()
    capped = cap * torch.tanh((leaf + bias) / cap) if cap else leaf + bias
    distribution = torch.distributions.Categorical(logits=capped / temperature)
    chosen = distribution.log_prob(targets[:, 0])
    expected = (chosen, distribution.entropy(), -temperature * torch.autograd.grad(chosen.sum(), leaf)[0])
    settings = softmax.SoftmaxSettings(cap, temperature, wants_entropy=True, wants_error=True)
    torch.testing.assert_close(softmax.fusible_softmax(logits.clone(), bias, targets, *settings), expected)
    torch.testing.assert_close(softmax.softmax_in_place(logits.clone(), bias, targets, settings), expected)


def test_a_confident_softmax_over_a_large_vocabulary_loses_no_small_terms(no_kernels):
    logits = torch.randn(2, 150_000, generator=torch.Generator().manual_seed(0)).index_fill(1, torch.tensor(0), 19.0)
    targets, exact = torch.zeros(2, 1, dtype=torch.long), logits.double().log_softmax(-1)[:, 0]
    chosen, _, _ = softmax.softmax_in_place(logits, None, targets, softmax.SoftmaxSettings(None, 1.0, False, True))
    assert (chosen - exact).abs().max() < 2e-6


def with_fault(monkeypatch, fault):
    """Replace the compiler by one that runs a layer through `fault`, with attention by the segments."""

    def compiled_wrongly(function):
        def layer(module, hidden, *args, **kwargs):
            return fault(module, lambda: function(module, hidden, *args, **kwargs))

        return layer

    monkeypatch.setattr(compiler, "_compile", compiled_wrongly)
    monkeypatch.setattr(ForestAttention, "traced", lambda self, layer, tiles: nullcontext(self.reference()))
    monkeypatch.setattr(flex_probe, "_probe", lambda kernel: flex.Verdict(why_not="it has no part in this"))


def one_token_wrong(module, run):
    output = run()
    return torch.cat([output[:, :-1], -output[:, -1:]], dim=1)


def one_gradient_wrong(module, run):
    weight = module.post_attention_layernorm.weight
    return run() + (weight - weight.detach()).sum()


def assert_given_up_with_the_right_gradient(ours, reason):
    plain, batch = logprob_model(tiny.model(), capabilities=NONE), examples(90, 70)
    with notices.scope():
        assert reference.relative_error(gradient(ours, batch), gradient(plain, batch)) < 1e-5
        assert [reason in notice.message for notice in notices.given() if notice.name == compiled.PATH] == [True]


@pytest.mark.parametrize("fault", [one_token_wrong, one_gradient_wrong])
def test_the_check_finds_one_wrong_token_or_one_wrong_weight_gradient(monkeypatch, fault):
    with_fault(monkeypatch, fault)
    ours = logprob_model(tiny.model(), flex=True)
    compiled.compile_layers(ours.model)
    assert_given_up_with_the_right_gradient(ours, "other results")


def test_giving_up_at_a_later_layer_does_not_break_activation_checkpointing(monkeypatch):
    def fail_in_the_second_layer(module, run):
        if module.self_attn.layer_idx:
            raise RuntimeError("no such kernel")
        return run().sinh().asinh()  # the same values, with other tensors saved for the backward pass

    with_fault(monkeypatch, fail_in_the_second_layer)
    ours = logprob_model(tiny.model(), flex=True)
    compiled.compile_layers(ours.model)
    checkpoint_activations(ours.model)
    assert_given_up_with_the_right_gradient(ours, "no such kernel")


def test_the_check_allows_for_a_layer_that_magnifies_rounding():
    def routed(hidden):
        """Like a router, it sends a token one way or the other by a comparison."""
        return torch.where(hidden[..., :1] > hidden[..., 1:2], hidden, -hidden)

    hidden = torch.randn(1, 4000, 8, generator=torch.Generator().manual_seed(1)).bfloat16().requires_grad_()
    tilted = torch.tensor([1 + 2**-7, 1, 1, 1, 1, 1, 1, 1]).bfloat16()
    assert not torch.equal(routed(hidden * tilted).sign(), routed(hidden).sign())
    check_module(lambda hidden: routed(hidden * tilted), routed, hidden, [])
    with pytest.raises(compiler.WrongResult):
        check_module(lambda hidden: -routed(hidden), routed, hidden, [])


def test_the_micro_batch_is_sized_again_once_compiling_has_been_given_up(monkeypatch):
    with_fault(monkeypatch, one_token_wrong)
    monkeypatch.setattr(softmax.CompiledSoftmax, "__call__", lambda *args: None)
    models = {"policy": logprob_model(tiny.model(), flex=True, compiled=True)}
    batcher = MicroBatcher(models, 1000, uncompiled_budget=lambda: 150)
    engine = Engine(models, batcher.forward, split=batcher.split, device="cpu", precision="float32")
    budgets = []
    for _ in range(2):
        engine.run(ObjectiveBatch(TokenBatch.of(examples(90, 70)), {"policy": CrossEntropy()}))
        budgets.append(batcher.budget)
    assert budgets == [1000, 150]
