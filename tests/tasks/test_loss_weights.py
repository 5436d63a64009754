"""Loss weights, from the row to the gradient, against each formula written plainly over the stock model."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

import treadle
from treadle import DPO, GRPO, KTO, SFT, Distill, Pretrain, RewardModel
from treadle.commands.verify.plain_loop import PlainLoop
from treadle.data.sample import Example
from treadle.errors import InputError
from treadle.model.objective import TokenBatch
from treadle.tasks.sft import CrossEntropy

import reference
import runs
import tiny

WEIGHTS = [0.5, 1, 3, 0.25, 1, 2]
ASKED = [257, *b"user\n", *b"Q", 258, 10, 257, *b"assistant\n"]


def weighted(rows):
    return [{**row, "weight": weight} for row, weight in zip(rows, WEIGHTS, strict=True)]


def chat(prompt, reply):
    return reference.sample([257, *b"user\n", *prompt.encode(), 258, 10, 257, *b"assistant\n"], [*reply.encode(), 258])


def two_replies(first, second, **columns):
    ask = {"role": "user", "content": "Q"}
    replies = [{"role": "assistant", "content": "one", **first}, {"role": "assistant", "content": "other", **second}]
    return {"messages": [ask, replies[0], ask, replies[1]], **columns}


def last_step(kind, model, tmp_path, rows, *, objective=None, **settings):
    """Return the policy before the last step, and that step's gradient."""
    spy = runs.Gradients()
    options = runs.options(kind, model, tmp_path / "run", rows, **{"steps": 1, "batch_size": len(rows), **settings})
    treadle.train(options, callbacks=[spy], objective=objective)
    return spy.steps[-1]["policy"]


def check(model, gradient, loss):
    assert reference.relative_error(gradient, reference.gradient(model, loss)) < 1e-4


@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", {}), ("llama", {"micro_batch_tokens": 16}), ("llama", {"data": {"stream": True}}), ("bloom", {})],
)
def test_sft_multiplies_a_rows_weight_by_a_replys_and_divides_by_the_scored_tokens(tmp_path, family, settings):
    chats = weighted(runs.chats(6))
    rows = [*chats, two_replies({"weight": 0.5}, {"loss_scale": 4}, weight=0.5), two_replies({"weight": 0}, {})]
    settings = {**settings, "data": {**settings.get("data", {}), "valid": rows}, "eval": {"before_training": True}}
    model, gradient = last_step(SFT, tiny.save(tmp_path / "model", family), tmp_path, rows, **settings)

    first = reference.sample(ASKED, [*b"one", 258])
    second = reference.sample([*ASKED, *b"one", 258, 10, *ASKED], [*b"other", 258])
    terms = [(row["weight"], chat(row["prompt"], row["completion"])) for row in chats]
    terms += [(0.25, first), (2, second), (1, second)]
    loss = -torch.cat([weight * reference.logprobs(model, sample) for weight, sample in terms]).mean()
    assert runs.column(tmp_path / "run", "loss") == pytest.approx([loss.item()], rel=1e-5)
    assert runs.column(tmp_path / "run", "eval/loss")[0] == pytest.approx(loss.item(), rel=1e-5)
    check(model, gradient, loss)


def test_a_row_alone_with_half_the_weight_has_half_the_gradient_and_a_weight_of_1_changes_no_bit(llama, tmp_path):
    row = runs.chats(1)[0]
    _, plain = last_step(SFT, llama, tmp_path / "plain", [row])
    _, whole = last_step(SFT, llama, tmp_path / "whole", [{**row, "weight": 1}])
    _, half = last_step(SFT, llama, tmp_path / "half", [{**row, "weight": 0.5}])
    assert torch.equal(whole, plain)
    assert torch.equal(2 * half, plain)


def test_a_documents_weight_follows_it_into_every_window(llama, tmp_path):
    rows = [{"text": "abcdefghijkl", "weight": 0.5}, {"text": "mno"}, {"text": "pqrstu", "weight": 2}]
    model, gradient = last_step(Pretrain, llama, tmp_path, rows, data={"max_length": 8})
    # The 24 tokens make three windows, each of which begins with the last token of the one before.
    pieces = [(0.5, [*b"abcdefghi"]), (0.5, [*b"ijkl", 256]), (1, [*b"mno", 256]), (2, [*b"pqrstu", 256])]
    terms = [weight * reference.logprobs(model, reference.sample(ids[:1], ids[1:])) for weight, ids in pieces]
    check(model, gradient, -torch.cat(terms).mean())


def test_dpo_weights_each_pair(llama, tmp_path):
    rows = weighted(runs.pairs())
    model, gradient = last_step(DPO, llama, tmp_path, rows, dpo={"beta": 0.1}, micro_batch_tokens=40)

    def reward(row, side):
        logprob = reference.logprobs(model, chat(row["prompt"], row[side])).sum()
        return 0.1 * (logprob - logprob.detach())  # in the first step, the policy is its own reference

    losses = [-row["weight"] * F.logsigmoid(reward(row, "chosen") - reward(row, "rejected")) for row in rows]
    check(model, gradient, torch.stack(losses).mean())


def test_kto_weights_each_row(llama, tmp_path):
    rows = [{**row, "label": number % 2 == 0} for number, row in enumerate(weighted(runs.chats(6)))]
    model, gradient = last_step(KTO, llama, tmp_path, rows, kto={"beta": 0.1}, micro_batch_tokens=40)
    losses = []
    for row in rows:
        logprob = reference.logprobs(model, chat(row["prompt"], row["completion"])).sum()
        direction = -1 if row["label"] else 1
        losses.append(row["weight"] * torch.sigmoid(direction * 0.1 * (logprob - logprob.detach())))
    check(model, gradient, torch.stack(losses).mean())


def test_a_reward_model_weights_each_pair(llama, tmp_path):
    rows = weighted(runs.pairs())
    model, gradient = last_step(RewardModel, llama, tmp_path, rows, steps=2)

    def score(row, side):
        return model(torch.as_tensor(chat(row["prompt"], row[side]).tokens)[None]).logits[0, 0]

    losses = [-row["weight"] * F.logsigmoid(score(row, "chosen") - score(row, "rejected")) for row in rows]
    check(model, gradient, torch.stack(losses).mean())


def test_distillation_weights_each_tokens_divergence(llama, tmp_path):
    rows = weighted(runs.chats(6))
    teacher_folder = tiny.save(tmp_path / "teacher", seed=1)
    model, gradient = last_step(Distill, llama, tmp_path, rows, distill={"teacher": teacher_folder})
    teacher = AutoModelForCausalLM.from_pretrained(teacher_folder).requires_grad_(False)
    terms = []
    for row in rows:
        sample = chat(row["prompt"], row["completion"])
        tokens = torch.as_tensor(sample.tokens)[None]
        ours, theirs = (one(tokens).logits[0, :-1][sample.scored[1:]].log_softmax(-1) for one in (model, teacher))
        terms.append(row["weight"] * (theirs.exp() * (theirs - ours)).sum(-1))
    check(model, gradient, torch.cat(terms).mean())


class Unweighted:
    unit = "token"

    def loss(self, scores, batch):
        return -scores.values.sum() / batch.token_count, {}


UNEQUAL_PAIR = {"prompt": "Q", "chosen": [{"role": "assistant", "content": "A", "weight": 0.5}], "rejected": "B"}


@pytest.mark.parametrize(
    ("kind", "rows", "objective", "cause"),
    [
        (GRPO, weighted(runs.prompts(6)), None, "a loss on sampled replies takes none"),
        (SFT, weighted(runs.chats(6)), Unweighted(), "weighted = True"),
        (DPO, [UNEQUAL_PAIR], None, "row 1: its replies have different weights"),
        *[(SFT, [two_replies({"weight": bad}, {})], None, "not a number") for bad in (-1, "nan", "high", [1])],
        (SFT, [two_replies({"weight": 2, "loss_scale": 3}, {})], None, "two different weights"),
        (SFT, [two_replies({"train_detail": [{"begin_offset": 0}]}, {})], None, "a part of a message"),
        (
            SFT,
            [{"messages": [{"role": "user", "content": "Q", "train": True}, two_replies({}, {})["messages"][1]]}],
            None,
            "not the assistant's",
        ),
    ],
)
def test_a_weight_that_cannot_be_honoured_is_refused(llama, tmp_path, kind, rows, objective, cause):
    with pytest.raises(InputError, match=cause):
        last_step(kind, llama, tmp_path, rows, objective=objective)


@pytest.mark.wide
@pytest.mark.parametrize("parallel", [{"dp": 2}, {"tp": 2}, {"pp": 2}, {"cp": 2}])
def test_ranks_give_the_weighted_update_of_one_process(llama, tmp_path, parallel):
    rows = [*weighted(runs.chats(6)), two_replies({"weight": 0.5}, {"weight": 4})]
    optim = {"name": "sgd", "lr": 1.0, "clip_norm": 0, "schedule": "constant"}
    for name, layout in (("alone", {"dp": 1}), ("ranks", {"dp": 1, **parallel})):
        treadle.train(
            runs.options(SFT, llama, tmp_path / name, rows, steps=1, batch_size=7, optim=optim, parallel=layout)
        )
    torch.testing.assert_close(runs.weights(tmp_path / "ranks"), runs.weights(tmp_path / "alone"), rtol=1e-4, atol=1e-5)


def test_the_plain_loop_of_verify_applies_the_weights():
    model = tiny.model()
    sample = chat("Q", "A")
    halved = replace(sample, weights=np.full(len(sample.tokens), 0.5, np.float32))
    gradients = PlainLoop(model=model).gradients(TokenBatch.of([Example(0, (halved,))]), CrossEntropy())
    gradient = torch.cat([tensor.flatten() for tensor in gradients.values()])
    check(model, gradient, -0.5 * reference.logprobs(model, sample).mean())


def test_inspect_shows_the_weights(llama, capsys):
    options = runs.options(SFT, llama, None, [two_replies({"weight": 0.5}, {})])
    treadle.inspect(options)
    assert "with the loss weights 0.5, 1" in " ".join(capsys.readouterr().out.split())


def test_a_resume_notices_a_changed_weight(llama, tmp_path):
    row = runs.chats(1)[0]
    last_step(SFT, llama, tmp_path, [{**row, "weight": 0.5}])
    with pytest.raises(InputError, match="training data"):
        last_step(SFT, llama, tmp_path, [{**row, "weight": 0.25}], steps=2)
