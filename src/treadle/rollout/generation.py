"""New rollouts: draw prompts, sample replies, score them."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, cast

from treadle.data.feed import Feed
from treadle.data.sample import Example
from treadle.engine.ranks import Ranks
from treadle.loop.state import State
from treadle.report import jsonl
from treadle.rollout.options import RolloutOptions
from treadle.rollout.rewards import Rewards
from treadle.rollout.rollout import Draw, Group, Rollout, informative, summarise
from treadle.rollout.sampler import Request, Sampler, Sampling
from treadle.seeds import derive_seed
from treadle.timers import Timers

_EVALUATED_AT_ONCE = 256


@dataclass
class Actor:
    """Prompts in, scored groups out."""

    sampler: Sampler
    sampling: Sampling
    rewards: Rewards | None  # on the first rank
    tokenizer: Any
    state: State
    timers: Timers
    seed: int
    ranks: Ranks

    def play(
        self, prompts: Sequence[Example], size: int, episode: int, earlier: Sequence[Group] = ()
    ) -> tuple[list[Group], dict[str, float]]:
        """`size` rollouts for each prompt, and what the reward functions logged. `earlier` is the episode so far."""
        seen = Counter(group[0].prompt_id for group in earlier)  # a small source in a mix can repeat a prompt
        requests = []
        for prompt in prompts:
            tokens, first = prompt.samples[0].tokens.tolist(), seen[prompt.id] * size
            seeds = (derive_seed(self.seed, "rollout", episode, prompt.id, first + number) for number in range(size))
            requests += [Request(tokens, seed) for seed in seeds]
            seen[prompt.id] += 1
        with self.timers("generate"):
            completions = self.sampler.sample(requests, self.sampling)
        with self.timers("reward"):
            examples = [prompt for prompt in prompts for _ in range(size)]
            scored = self.ranks.decide(lambda: cast(Rewards, self.rewards).score(examples, completions, self.state))
        extras = scored.extras | {f"reward/{name}": values for name, values in scored.by_function.items()}
        shown = [self.tokenizer.decode(prompt.samples[0].tokens) for prompt in prompts]
        rollouts = [
            Rollout(
                episode=episode,
                group=len(earlier) + index // size,
                prompt_id=prompts[index // size].id,
                prompt=shown[index // size],
                text=scored.texts[index],
                reward=scored.rewards[index],
                truncated=completion.truncated,
                version=self.state.step,
                prompt_tokens=list(requests[index].prompt),
                tokens=completion.tokens,
                logprobs=completion.logprobs,
                extras={name: jsonl.plain(values[index]) for name, values in extras.items()},
            )
            for index, completion in enumerate(completions)
        ]
        return [rollouts[start : start + size] for start in range(0, len(rollouts), size)], scored.metrics

    def evaluate(self, prompts: Sequence[Example]) -> dict[str, float]:
        """One greedy reply to each prompt."""
        greedy = replace(self, sampling=replace(self.sampling, temperature=0.0))
        rollouts: list[Rollout] = []
        rest = iter(prompts)
        while some := list(islice(rest, _EVALUATED_AT_ONCE)):
            rollouts += [group[0] for group in greedy.play(some, 1, episode=0)[0]]
        return {"examples": len(rollouts), **summarise(rollouts)}


class Generation:
    """A `Collector` that generates."""

    def __init__(self, feed: Feed, actor: Actor, options: RolloutOptions) -> None:
        self._feed, self._actor, self._options = feed, actor, options

    def collect(self, episode: int) -> list[Draw]:
        feed, options, epoch = self._feed, self._options, self._feed.epochs
        batches: list[list[Example]] = []
        while len(batches) < options.steps_per_episode and feed.epochs == epoch:
            batches.append(feed.next())
        prompts = [prompt for batch in batches for prompt in batch]
        played, logged = self._actor.play(prompts, options.group_size, episode)
        logs = [logged]
        for _ in range(options.redraws):
            missing = len(prompts) - sum(map(informative, played))
            if missing and feed.epochs == epoch:
                more, logged = self._actor.play(feed.take(missing), options.group_size, episode, played)
                played, logs = played + more, [*logs, logged]
        metrics = {name: statistics.fmean(log[name] for log in logs if name in log) for one in logs for name in one}
        kept = [group for group in played if informative(group) or not options.redraws]
        rest = iter(kept)
        steps = [groups for batch in batches if (groups := list(islice(rest, len(batch))))] or [[]]
        draws = []
        for groups in steps:
            # The reward of the kept groups alone would not show how well the policy does.
            measured = summarise([rollout for group in (played if options.redraws else groups) for rollout in group])
            measured |= {"filtered": 1 - len(kept) / len(played)} if options.redraws else {}
            draws.append(Draw(groups, feed.epochs if groups is steps[-1] else epoch, metrics | measured))
        return draws

    def steps_in(self, epochs: int) -> int | None:
        return self._feed.steps_in(epochs)

    def state_dict(self) -> dict[str, Any]:
        return self._feed.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._feed.load_state_dict(state)
