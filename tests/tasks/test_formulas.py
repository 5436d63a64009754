"""Each task's gradient in a real run, against its formula written plainly over the stock model."""

import statistics

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

import treadle
from treadle import DPO, GRPO, PPO, SFT, RewardModel

import reference
import runs
import tiny

LORA = {"lora": {"rank": 2}, "optim": {"lr": 0.05}}


def spy_on(kind, model, tmp_path, **settings):
    spy = runs.Gradients()
    treadle.train(runs.options(kind, model, tmp_path / "run", **settings), callbacks=[spy])
    return spy.steps


def stock(folder):
    return AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)


def check(step, name, loss):
    model, ours = step[name]
    assert reference.relative_error(ours, reference.gradient(model, loss)) < 1e-4


def chat(prompt, reply):
    """By hand: ChatML over bytes, with the reply and its end-of-turn token scored."""
    return reference.sample([257, *b"user\n", *prompt.encode(), 258, 10, 257, *b"assistant\n"], [*reply.encode(), 258])


def logprobs(model, rollout, temperature=1.0):
    return reference.logprobs(model, reference.sample(rollout["prompt_tokens"], rollout["tokens"]), temperature)


def test_sft_is_the_mean_over_reply_tokens(llama, tmp_path):
    step = spy_on(SFT, llama, tmp_path, steps=1, batch_size=10, micro_batch_tokens=50)[0]
    loss = -torch.cat([reference.logprobs(step["policy"][0], chat(*row.values())) for row in runs.chats()]).mean()
    assert runs.column(tmp_path / "run", "loss") == pytest.approx([loss.item()], rel=1e-5)
    check(step, "policy", loss)


@pytest.mark.parametrize("settings", [{}, {"micro_batch_tokens": 16}, {**LORA, "micro_batch_tokens": 30}])
def test_dpo_also_where_a_pair_is_longer_than_the_micro_batch(gpt2, tmp_path, settings):
    step = spy_on(DPO, gpt2, tmp_path, steps=2, batch_size=6, dpo={"beta": 0.03}, **settings)[1]
    policy = step["policy"][0]
    start = stock(gpt2)

    def reward(sample):
        return 0.03 * (reference.logprobs(policy, sample).sum() - reference.logprobs(start, sample).sum())

    margins = torch.stack(
        [reward(chat(r["prompt"], r["chosen"])) - reward(chat(r["prompt"], r["rejected"])) for r in runs.pairs()]
    )
    assert margins.abs().min() > 1e-3
    assert runs.column(tmp_path / "run", "loss") == pytest.approx(
        [0.693147, -F.logsigmoid(margins).mean().item()], rel=1e-4
    )
    check(step, "policy", -F.logsigmoid(margins).mean())


@pytest.mark.parametrize("kind", ["llama", "bloom"])
@pytest.mark.parametrize("settings", [{"micro_batch_tokens": 16}, LORA])
def test_a_reward_model_scores_the_end_of_the_reply(kind, tmp_path, settings):
    step = spy_on(RewardModel, tiny.save(tmp_path / "model", kind), tmp_path, steps=2, batch_size=6, **settings)[1]
    model = step["policy"][0]

    def score(prompt, reply):
        return model(torch.as_tensor(chat(prompt, reply).tokens)[None]).logits[0, 0]

    margins = torch.stack([score(r["prompt"], r["chosen"]) - score(r["prompt"], r["rejected"]) for r in runs.pairs()])
    check(step, "policy", -F.logsigmoid(margins).mean())


def patchy(completion_ids, prompts, **columns):
    """One group with equal rewards, and some samples with none."""
    rewards = runs.high_tokens(completion_ids)
    for index, prompt in enumerate(prompts):
        if "0" in prompt:
            rewards[index] = 0.1
        elif index % 4 == 1:
            rewards[index] = None
    return rewards


@pytest.mark.parametrize(
    ("grpo", "rollout", "settings"),
    [
        ({}, {}, {}),
        ({"kl": 0.3, "clip": 0.1, "clip_high": 0.3}, {"temperature": 0.7, "top_p": 0.9}, {"micro_batch_tokens": 12}),
        ({"scale_advantages": False, "average": "constant"}, {"mask_truncated": True}, {}),
        ({"ratio": "sample", "kl": 0.1}, {}, {"micro_batch_tokens": 5, **LORA}),
        ({"average": "samples"}, {"correction_cap": 1.5}, {}),
    ],
)
def test_grpo_and_its_variants_where_the_ratio_is_not_1(llama, tmp_path, grpo, rollout, settings):
    stops = [chr(code) for code in range(65, 100)]  # so that lengths differ
    rollout = {"group_size": 4, "passes": 2, "stop": stops, **rollout}
    steps = spy_on(GRPO, llama, tmp_path, steps=2, batch_size=7, reward=patchy, grpo=grpo, rollout=rollout, **settings)
    rollouts = runs.rollouts(tmp_path / "run")
    start = stock(llama)
    temperature = rollout.get("temperature", 1.0)
    counted = [r for r in rollouts if not (r["truncated"] and rollout.get("mask_truncated"))]
    assert len(rollouts) == 28 and 0 < sum(r["truncated"] for r in rollouts) < 28
    low = 1 - grpo.get("clip", 0.2)
    high = 1 + grpo.get("clip_high", 0.2)
    for step in steps:
        loss = 0
        for r in (r for r in counted if r["reward"] is not None):
            group = [o["reward"] for o in rollouts if o["prompt_id"] == r["prompt_id"] and o["reward"] is not None]
            spread = statistics.stdev(group) + 1e-4 if grpo.get("scale_advantages", True) else 1
            advantage = (r["reward"] - statistics.mean(group)) / spread
            new = logprobs(step["policy"][0], r, temperature)
            old = logprobs(start, r, temperature)
            ratio = ((new - old).mean().expand(len(new)) if grpo.get("ratio") == "sample" else new - old).exp()
            per_token = -torch.minimum(ratio * advantage, ratio.clamp(low, high) * advantage)
            per_token = per_token + grpo.get("kl", 0) * ((old - new).exp() - (old - new) - 1)
            divisors = {
                "tokens": sum(len(o["tokens"]) for o in counted),
                "samples": len(counted) * len(new),
                "constant": len(counted) * 6,
            }
            loss += per_token.sum() / divisors[grpo.get("average", "samples" if "ratio" in grpo else "tokens")]
        check(step, "policy", loss)
    first, second = runs.rows(tmp_path / "run")
    assert first["clipped"] == 0 < second["clipped"] and first["logprob_gap"] < 1e-4 and "logprob_gap" not in second


def test_replayed_samples_are_weighted_by_their_capped_ratio_to_the_sampler(llama, tmp_path):
    replay = {"episodes": 1, "pick": lambda groups, count, random: groups}
    step = spy_on(GRPO, llama, tmp_path, steps=2, replay=replay, rollout={"correction_cap": 1.2})[1]
    rollouts = runs.rollouts(tmp_path / "run")
    loss = 0
    weights = []
    for r in rollouts:
        group = [o["reward"] for o in rollouts if o["prompt_id"] == r["prompt_id"]]
        new = logprobs(step["policy"][0], r)
        weights.append((new.detach() - torch.tensor(r["logprobs"])).exp().clamp(max=1.2))
        loss -= (weights[-1] * new).sum() * (r["reward"] - statistics.mean(group)) / (statistics.stdev(group) + 1e-4)
    assert torch.cat(weights).min() < 0.8 and torch.cat(weights).max() == 1.2
    check(step, "policy", loss / sum(len(r["tokens"]) for r in rollouts))


@pytest.mark.parametrize("settings", [{}, {"micro_batch_tokens": 9, **LORA}])
def test_ppo_policy_and_critic_where_the_ratio_is_not_1(llama, tmp_path, settings):
    ppo = {"kl": 0.2, "gamma": 0.9, "lam": 0.8, "value_clip": 0.05, "value_weight": 0.7}
    *_, begin, step = spy_on(PPO, llama, tmp_path, steps=4, ppo=ppo, rollout={"passes": 2}, **settings)
    rollouts = [r for r in runs.rollouts(tmp_path / "run") if r["step"] == 3]
    start = stock(llama)

    def values(critic, r):
        hidden = critic.model(torch.tensor([r["prompt_tokens"] + r["tokens"]])).last_hidden_state
        return critic.score(hidden)[0, len(r["prompt_tokens"]) - 1 : -1, 0]

    old = torch.cat([logprobs(begin["policy"][0], r) for r in rollouts]).detach()
    before = torch.cat([values(begin["critic"][0], r) for r in rollouts]).detach()
    advantages = []
    for r in rollouts:
        rewards = -0.2 * (logprobs(begin["policy"][0], r) - logprobs(start, r)).detach()
        rewards[-1] += r["reward"]
        v = [*values(begin["critic"][0], r).tolist(), 0]
        deltas = [rewards[t].item() + 0.9 * v[t + 1] - v[t] for t in range(len(rewards))]
        advantages += [sum((0.9 * 0.8) ** k * delta for k, delta in enumerate(deltas[t:])) for t in range(len(deltas))]
    advantages = torch.tensor(advantages)
    returns = before + advantages
    whitened = (advantages - advantages.mean()) / advantages.std()
    ratio = (torch.cat([logprobs(step["policy"][0], r) for r in rollouts]) - old).exp()
    assert (ratio - 1).abs().max() > 0.2
    check(step, "policy", -torch.minimum(ratio * whitened, ratio.clamp(0.8, 1.2) * whitened).mean())
    now = torch.cat([values(step["critic"][0], r) for r in rollouts])
    held = before + (now - before).clamp(-0.05, 0.05)
    check(step, "critic", 0.7 * 0.5 * torch.maximum((now - returns) ** 2, (held - returns) ** 2).mean())
