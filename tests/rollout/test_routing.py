"""Routing replay: the sampler records each token's experts, and the trainer sends the token to the same ones."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import treadle
from treadle import GRPO, InputError
from treadle.batching import routes
from treadle.commands.verify.command import check_trial
from treadle.commands.verify.shorten import shortened
from treadle.commands.verify.trial import Trial
from treadle.data.sample import Example
from treadle.engine.engine import Engine
from treadle.inference.requests import Completion
from treadle.model.experts import routing
from treadle.model.forward.logprob_model import LogProbModel
from treadle.model.forward.micro_batcher import MicroBatcher, ObjectiveBatch
from treadle.model.forward.paths import ModelPaths
from treadle.model.objective import TokenBatch
from treadle.model.preparing.checkpointing import checkpoint_activations
from treadle.rollout.rollout import Rollout
from treadle.tasks.sft import CrossEntropy

import reference
import runs
import tiny


def test_the_gradient_is_that_of_the_given_experts_however_the_batch_is_split():
    random, model = np.random.default_rng(0), tiny.model("mixtral")
    samples = [reference.sample([7] * 12, random.integers(256, size=size).tolist()) for size in (30, 5, 9)]
    tables = [random.random((len(each.tokens) - 1, 2, 4)).argsort()[..., :2] for each in samples]
    samples = [replace(each, routing=table) for each, table in zip(samples, tables, strict=True)]
    batch = TokenBatch.of([Example(number, (each,)) for number, each in enumerate(samples)])

    first = min(samples, key=lambda each: each.tokens.tobytes())  # its record of the shared prompt counts
    for sample in samples:
        given = torch.tensor(np.concatenate([first.routing[:12], sample.routing[12:]]))

        def forced(router, inputs, output, given=given):
            chosen = given[:, [layer.mlp.gate for layer in model.model.layers].index(router)]
            return output[0], output[0].gather(1, chosen).softmax(-1), chosen

        hooks = [layer.mlp.gate.register_forward_hook(forced) for layer in model.model.layers]
        tokens = torch.tensor(sample.tokens)
        losses = torch.nn.functional.cross_entropy(model(tokens[None, :-1]).logits[0], tokens[1:], reduction="none")
        (losses[sample.scored[1:]].sum() / batch.token_count).backward()
        for hook in hooks:
            hook.remove()
    expected = reference.gradient(model)

    assert routing.watch_routers(model)
    models = {"policy": LogProbModel(model, ModelPaths(replays_routing=True))}
    checkpoint_activations(model)
    for budget in (200, 16):
        batcher = MicroBatcher(models, budget)
        engine = Engine(models, batcher.forward, split=batcher.split, device="cpu", precision="float32")
        engine.run(ObjectiveBatch(batch, {"policy": CrossEntropy()}))
        assert reference.relative_error(reference.gradient(model), expected) < 1e-5


def test_each_turn_and_each_branch_keeps_the_routing_that_it_was_sampled_with():
    calls = [([1, 2], [3]), ([1, 2, 3, 4], [5, 6]), ([1, 9], [8])]
    rollout = Rollout(episode=1, group=0, prompt_id=0, prompt_tokens=[1, 2], version=0)
    for number, (prompt, tokens) in enumerate(calls):
        record = routes.encode(np.full((len(prompt + tokens) - 1, 1, 1), number))
        rollout = rollout.with_call(prompt, Completion(tokens, [-1.0] * len(tokens), truncated=False, routing=record))
    assert [each.routing.ravel().tolist() for each in rollout.example().samples] == [[0, 0, 1, 1, 1], [2, 2]]


def test_a_run_replays_it_resumes_to_the_same_bits_and_passes_verify(tmp_path):
    rollout = {"reuse_routing": True, "passes": 2}
    settings = {"steps": 4, "optim": {"lr": 0.05}, "grpo": {"kl": 0.1}, "rollout": rollout}
    whole = runs.options(GRPO, tiny.save(tmp_path / "model", "mixtral"), tmp_path / "whole", **settings)
    own = replace(whole, out=tmp_path / "own", rollout=replace(whole.rollout, reuse_routing=False))
    resumed = replace(whole, out=tmp_path / "resumed")
    for options in (whole, own, replace(resumed, stop_after=1), resumed):
        treadle.train(options)
    runs.assert_same_run(resumed.out, whole.out)
    replayed, free = (runs.column(each.out, "grad_norm") for each in (whole, own))
    assert replayed[0] == pytest.approx(free[0], rel=1e-5)
    assert replayed[1] != pytest.approx(free[1], rel=1e-3)  # the update has moved some tokens to other experts
    checks = check_trial(Trial(shortened(whole)), tmp_path / "checks", kill=False)
    assert [check for check in checks if check.result != "pass"] == []
    with pytest.raises(InputError, match="no routing to reuse"):
        treadle.train(replace(whole, out=tmp_path / "saved", rollout=replace(whole.rollout, saved=str(own.out))))


def test_a_dense_model_and_a_server_are_refused(llama, tmp_path):
    with pytest.raises(InputError, match="has no experts"):
        treadle.train(runs.options(GRPO, llama, tmp_path, rollout={"reuse_routing": True}))
    with pytest.raises(InputError, match="own sampler"):
        treadle.RolloutOptions(reuse_routing=True, backend="vllm", url="http://127.0.0.1:1")
