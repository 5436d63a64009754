"""The actor, which turns prompts into groups of scored rollouts: `start` them, `wait` for them, and `score` them."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from treadle.data.images.keys import images_in
from treadle.data.images.reader import ImageReader
from treadle.data.sample import Example
from treadle.distributed.ranks import Ranks
from treadle.inference.requests import Sampling
from treadle.inference.text import Decoder
from treadle.loop.state import State
from treadle.report.jsonl import JsonObject
from treadle.rollout.backends.backend import RolloutBackend, Wait
from treadle.rollout.dialogue import EVALUATION_EPISODE, Dialogue, RolloutSpec
from treadle.rollout.failures import Failures
from treadle.rollout.journal import EpisodeJournal, Journal
from treadle.rollout.metrics import mean_of_logs
from treadle.rollout.rewards.combined import RewardResult
from treadle.rollout.rollout import Group, Rollout
from treadle.rollout.rows import groups_from_rows, groups_to_rows
from treadle.rollout.scoring import Scorer, messages_after_prompt, with_rewards
from treadle.seeds import derive_seed
from treadle.timers import Timers

EVALUATION_ROLLOUTS = 256  # An evaluation starts at most this many rollouts at a time.


@dataclass(frozen=True, kw_only=True)
class PendingRollouts:
    """Rollouts that were started together, and that have not yet been returned with their rewards."""

    episode: int
    group_size: int
    dialogues: list[Dialogue]  # one for each rollout, in the order of their groups
    reward_batches: list[list[Dialogue]]  # One call of a reward function gets one of these.
    journal: EpisodeJournal  # On the first rank, it receives each rollout and each batch's rewards.
    wait: Wait  # It comes from `RolloutBackend.start`. With the in-process backend, calling it does the sampling.


@dataclass(frozen=True)
class ScoredGroups:
    """Groups of rollouts that have their rewards."""

    groups: list[Group]
    logged_metrics: dict[str, float]  # the mean of what reward functions passed to `log_metric`

    @classmethod
    def joined(cls, parts: Sequence["ScoredGroups"]) -> "ScoredGroups":
        """Return the groups of all the parts, as if they had been scored together."""
        groups = []
        for part in parts:
            groups.extend(part.groups)
        sizes_and_metrics = [(len(part.groups), part.logged_metrics) for part in parts]
        return cls(groups, mean_of_logs(sizes_and_metrics))

    def __reduce__(self) -> tuple[object, ...]:
        """Send the groups to other ranks as rows, since an agent's whole prompts grow with the square of its calls."""
        return _scored_groups_from_rows, (groups_to_rows(self.groups), self.logged_metrics)


def _scored_groups_from_rows(rows: list[list[JsonObject]], logged_metrics: dict[str, float]) -> ScoredGroups:
    return ScoredGroups(groups_from_rows(rows), logged_metrics)


def _wait_for_all(waits: Sequence[Wait], meanwhile: Callable[[], None]) -> None:
    for wait in waits:
        wait(meanwhile)


@dataclass(frozen=True, kw_only=True)
class Actor:
    """Samples and scores rollouts. All ranks make the same calls, and get the same results."""

    backend: RolloutBackend
    sampling: Sampling
    make_dialogue: Callable[[RolloutSpec], Dialogue]
    release_environment: Callable[[object], None]  # It gets each `Dialogue.environment` once that has been scored.
    # It splits dialogues into lists that the backend starts one after another, if a server has too few sessions.
    waves: Callable[[list[Dialogue]], list[list[Dialogue]]]
    evaluation_rollouts: int  # An evaluation starts at most this many rollouts at a time, or else one group.
    scorer: Scorer
    failures: Failures
    journal: Journal | None  # Only the first rank of a training run has one.
    decode: Decoder
    images: ImageReader | None
    state: State
    timers: Timers
    seed: int
    ranks: Ranks

    def start(
        self, prompts: Sequence[Example], *, group_size: int, episode: int, earlier: Sequence[Group] = ()
    ) -> PendingRollouts:
        """Start a group of rollouts for each prompt. `earlier` holds the groups that this episode already has."""
        specs = self._specs(prompts, group_size=group_size, episode=episode, earlier=earlier)
        dialogues = [self.make_dialogue(spec) for spec in specs]
        reward_batches = self.scorer.split(dialogues, group_size)

        journal = EpisodeJournal(file=None)
        if self.journal is not None and episode != EVALUATION_EPISODE:
            journal = self.journal.open_episode(episode)
        for batch in reward_batches:
            journal.restore(batch)
        # Each finished rollout is handed to the journal, with a file or without, and scoring reads it from there.
        waits = []
        for wave in self.waves(dialogues):
            to_run = journal.wrap(
                wave, lockstep=self.backend.lockstep, has_reward_functions=self.scorer.rewards is not None
            )
            waits.append(self.backend.start(to_run, self.sampling))

        return PendingRollouts(
            episode=episode,
            group_size=group_size,
            dialogues=dialogues,
            reward_batches=reward_batches,
            journal=journal,
            wait=partial(_wait_for_all, waits),
        )

    def wait(self, pending: PendingRollouts) -> None:
        """Sample until all the pending rollouts are finished."""

        def meanwhile() -> None:
            if self.scorer.by_group:
                self._score_finished_batches(pending)

        with self.timers("generate"):
            pending.wait(meanwhile)

    def score(self, pending: PendingRollouts) -> ScoredGroups:
        """Return the finished rollouts with their rewards. The first rank computes them, and sends them to the rest."""
        with self.timers("reward"):
            scored = self.ranks.run_on_first(partial(self._score, pending))
        return replace(scored, groups=self.failures.rewarded(scored.groups))

    def discard_from(self, episode: int) -> None:
        """Give up the rollouts of this episode and of any later one, so that a resume samples them anew."""
        self.backend.cancel()
        if self.journal is not None:
            self.journal.discard_from(episode)

    def generate(
        self, prompts: Sequence[Example], *, group_size: int, episode: int, earlier: Sequence[Group] = ()
    ) -> ScoredGroups:
        """Start, wait for and score a group of rollouts for each prompt."""
        pending = self.start(prompts, group_size=group_size, episode=episode, earlier=earlier)
        self.wait(pending)
        return self.score(pending)

    def evaluate(self, prompts: Sequence[Example], group_size: int) -> ScoredGroups:
        """Return a scored group for each held-out prompt. With a group size of 1, decoding is greedy.

        Evaluations have an episode number of their own, so all of them use the same seeds, and training uses none.
        """
        sampling = replace(self.sampling, routing=False)
        if group_size == 1:
            sampling = replace(sampling, temperature=0.0)
        actor = replace(self, sampling=sampling)

        self.backend.sync_weights()
        prompts_at_once = max(self.evaluation_rollouts // group_size, 1)
        parts = []
        groups: list[Group] = []
        for start in range(0, len(prompts), prompts_at_once):
            batch = prompts[start : start + prompts_at_once]
            scored = actor.generate(batch, group_size=group_size, episode=EVALUATION_EPISODE, earlier=groups)
            parts.append(scored)
            groups.extend(scored.groups)
        self.backend.sleep()
        # The reward of a failure may depend on other groups, and must not depend on which batch they were in.
        return replace(ScoredGroups.joined(parts), groups=self.failures.rewarded(groups))

    def _specs(
        self, prompts: Sequence[Example], *, group_size: int, episode: int, earlier: Sequence[Group]
    ) -> list[RolloutSpec]:
        """Describe each rollout. Its seed depends on the episode and the prompt, and not on the rest of the batch."""
        # A small source in a mix can give a prompt twice in one episode, and the second group needs other seeds.
        groups_of_prompt = Counter(group[0].prompt_id for group in earlier)
        specs = []
        for group_index, prompt in enumerate(prompts, start=len(earlier)):
            first_number = groups_of_prompt[prompt.id] * group_size
            groups_of_prompt[prompt.id] += 1
            for number in range(first_number, first_number + group_size):
                spec = RolloutSpec(
                    example=prompt,
                    seed=derive_seed(self.seed, "rollout", episode, prompt.id, number),
                    sampling=self.sampling,
                    episode=episode,
                    group=group_index,
                    step=self.state.step,
                )
                specs.append(spec)
        return specs

    def _score(self, pending: PendingRollouts) -> ScoredGroups:
        journal = pending.journal
        self._score_finished_batches(pending)
        journal.flush()
        for dialogue in pending.dialogues:
            self.release_environment(dialogue.environment)

        result = RewardResult.concatenated([journal.rewards(batch) for batch in pending.reward_batches])
        rollouts = with_rewards(journal.rollouts(pending.dialogues), result)
        rollouts = self._with_text(rollouts)

        size = pending.group_size
        groups: list[Group] = [rollouts[start : start + size] for start in range(0, len(rollouts), size)]
        return ScoredGroups(groups, result.metrics)

    def _score_finished_batches(self, pending: PendingRollouts) -> None:
        """Compute the rewards of each batch whose rollouts are all finished, unless the journal has them already."""
        journal = pending.journal
        for batch in pending.reward_batches:
            if journal.has_rollouts(batch) and not journal.has_rewards(batch):
                result = self.scorer.score(batch, journal.rollouts(batch))
                journal.add_rewards(batch, result)

    def _with_text(self, rollouts: Sequence[Rollout]) -> list[Rollout]:
        """Return the rollouts with what a person reads of them: the prompt, its images, and the text after it."""
        decode_prompt = cache(partial(self.decode, special=True))  # The rollouts of a group share their prompt.
        readable = []
        for rollout in rollouts:
            messages = messages_after_prompt(rollout, self.decode)
            rollout = replace(
                rollout,
                prompt=decode_prompt(tuple(rollout.prompt_tokens)),
                text="\n".join(message["content"] for message in messages),
                images=self._thumbnails(rollout.prompt_tokens),
            )
            if not rollout.calls:  # No weights took part in it, so it does not count as stale.
                rollout = replace(rollout, version=self.state.step)
            readable.append(rollout)
        return readable

    def _thumbnails(self, prompt_tokens: list[int]) -> list[str]:
        if self.images is None:
            return []
        return [self.images.thumbnail(key) for key in images_in(np.array(prompt_tokens))]
