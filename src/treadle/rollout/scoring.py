"""Scores finished rollouts. A reward is the sum of `--reward` and of what an environment or an agent has given."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

import torch

from treadle.data.formats.messages import Message
from treadle.data.images.keys import images_in
from treadle.data.images.reader import ImageReader
from treadle.data.sample import Example
from treadle.engine.randomness import seeded
from treadle.errors import require
from treadle.inference.text import Decoder
from treadle.loop.state import State
from treadle.report import jsonl
from treadle.rollout.dialogue import EVALUATION_EPISODE, Dialogue
from treadle.rollout.rewards.combined import RewardResult, Rewards
from treadle.rollout.rewards.images import with_pictures
from treadle.rollout.rewards.judge.reward import Sampled
from treadle.rollout.rollout import Rollout


@dataclass(frozen=True, kw_only=True)
class Scorer:
    """Computes the rewards of batches of rollouts, on the first rank."""

    rewards: Rewards | None  # This is None on the other ranks, and in a run without `--reward`.
    by_group: bool = False  # whether a group is scored as soon as it is finished (`--rollout.reward_each_group`)
    dialogue_reward_name: str = "environment"  # or "agent": the name under which a dialogue's own reward is logged
    decode: Decoder
    images: ImageReader | None
    state: State

    def split(self, dialogues: list[Dialogue], group_size: int) -> list[list[Dialogue]]:
        """Split dialogues into the batches that are scored together: one for each group, or one for all of them."""
        if not dialogues:
            return []
        if not self.by_group:
            return [dialogues]
        return [dialogues[start : start + group_size] for start in range(0, len(dialogues), group_size)]

    def score(self, dialogues: Sequence[Dialogue], rollouts: Sequence[Rollout]) -> RewardResult:
        """Return the rewards of one batch, given its dialogues and the rollout that each has produced."""
        # Reward functions must not use the run's random state, because a resume skips the calls that the journal has.
        with seeded(dialogues[0].spec.seed, torch.device("cpu")):
            result = self._call_rewards(dialogues, rollouts)

        dialogue_rewards = [rollout.reward for rollout in rollouts]
        if all(reward is None for reward in dialogue_rewards):
            return result
        totals = list(map(add_rewards, result.rewards, dialogue_rewards))
        by_function = {**result.by_function, self.dialogue_reward_name: dialogue_rewards}
        return replace(result, rewards=totals, by_function=by_function)

    def _call_rewards(self, dialogues: Sequence[Dialogue], rollouts: Sequence[Rollout]) -> RewardResult:
        """Call everything that `--reward` names. A rollout that has failed is not shown to it, and gets no value."""
        examples = [dialogue.spec.example for dialogue in dialogues]
        unscored = RewardResult.of_none(examples)
        replied = [index for index, rollout in enumerate(rollouts) if rollout.calls and not rollout.error]
        if self.rewards is None or not replied:
            return unscored
        pictured = {example: with_pictures(example, self.images) for example in set(examples)}
        result = self.rewards.score(
            examples=[pictured[examples[index]] for index in replied],
            turns=[messages_after_prompt(rollouts[index], self.decode) for index in replied],
            tokens=[rollouts[index].tokens for index in replied],
            state=self.state,
            environments=[dialogues[index].environment for index in replied],
            sampled=Sampled(
                groups=[dialogues[index].spec.group for index in replied],
                openings=[self._opening(rollouts[index]) for index in replied],
                seed=dialogues[0].spec.seed,
                is_evaluation=dialogues[0].spec.episode == EVALUATION_EPISODE,
            ),
        )
        return unscored.filled([(replied, result)])

    def _opening(self, rollout: Rollout) -> str | None:
        """Return for a judge the text that a multi-turn rollout began from, which may differ from its row's prompt."""
        if not (rollout.turns and self.rewards and self.rewards.judges):
            return None
        return self.decode(rollout.calls[0].prompt_tokens)


def check_prompts(rewards: Rewards, prompts: Sequence[Example], images: ImageReader | None) -> None:
    """Refuse prompts that these rewards cannot score, before any reply is sampled."""
    rewards.check(with_pictures(prompts[0], images))
    rewards.check_every_row(prompts)
    reads_only_text = rewards.has_model or rewards.judges
    if images is not None and reads_only_text and any(images_in(prompt.samples[0].tokens) for prompt in prompts):
        require(not rewards.has_model, "The data has images, and a reward model reads text.")
        require(not rewards.judges, "The data has images, and a judge is shown only text.")


def with_rewards(rollouts: Sequence[Rollout], result: RewardResult) -> list[Rollout]:
    """Return the rollouts with their rewards, answers and extras. All of them get the same keys in `extras`."""
    columns = dict(result.extras)
    for name, values in result.by_function.items():
        columns[f"reward/{name}"] = values
    dialogue_keys = dict.fromkeys(chain.from_iterable(rollout.extras for rollout in rollouts))
    for key in dialogue_keys:
        columns[key] = [rollout.extras.get(key) for rollout in rollouts]

    scored = []
    for index, rollout in enumerate(rollouts):
        extras = {name: jsonl.plain(values[index]) for name, values in columns.items()}
        scored.append(replace(rollout, reward=result.rewards[index], answer=result.answers[index], extras=extras))
    return scored


def messages_after_prompt(rollout: Rollout, decode: Decoder) -> list[Message]:
    """Return the rollout's turns, or for a plain reply, the one assistant message that holds its text."""
    if rollout.turns:
        return rollout.turns
    return [{"role": "assistant", "content": decode(call.tokens)} for call in rollout.calls]


def add_rewards(first: float | None, second: float | None) -> float | None:
    """Return the sum of two rewards, in which None adds nothing. If both are None, so is the sum."""
    if first is None and second is None:
        return None
    return (first or 0.0) + (second or 0.0)
