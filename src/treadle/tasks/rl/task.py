"""What GRPO and PPO have in common: everything but the advantages and the objectives."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TypeVar

import torch
from torch import Tensor

from treadle.data.sample import Example
from treadle.errors import require
from treadle.inference.sampler import Sampling
from treadle.inference.stops import stop_tokens
from treadle.inference.text import Decoder
from treadle.inference.untemplated import warn_if_untemplated
from treadle.loop.callback import Callback
from treadle.model.backbone import Model
from treadle.model.objective import Objective
from treadle.model.shape import shape_of
from treadle.rollout.actor import Actor
from treadle.rollout.envs.agent import Agent, AgentDialogue
from treadle.rollout.envs.conversation import Conversation
from treadle.rollout.envs.dialogue import Dialogue, MultiTurn, Playable
from treadle.rollout.envs.rendering import TurnRenderer
from treadle.rollout.episodes import Episodes, ExperienceBatch, RolloutFiles
from treadle.rollout.files import SavedRollouts
from treadle.rollout.generation import RolloutGenerator
from treadle.rollout.journal import Journal
from treadle.rollout.ledger import Scorer
from treadle.rollout.metrics import pass_rates, summarise
from treadle.rollout.replay import Replay
from treadle.rollout.rewards.combined import Rewards
from treadle.rollout.rewards.images import with_pictures
from treadle.rollout.rewards.watchdog import Watchdog
from treadle.rollout.rollout import Collector, Group, Rollout
from treadle.rollout.user_code import UserFiles
from treadle.tasks.options import ReinforcementOptions
from treadle.tasks.rl.backends import check_sampler, environments_of, open_backend
from treadle.tasks.task import (
    POLICY,
    Context,
    Evaluator,
    LoadedModels,
    Measured,
    ModelBuilder,
    ModelRole,
    Task,
    Training,
)

Options = TypeVar("Options", bound=ReinforcementOptions)
_OFF_POLICY_CAP = 2.0


@dataclass
class _Algorithm:
    """The task with its loaded models, as `Episodes` takes it."""

    objectives: Mapping[str, Objective]
    prepare: Callable[..., ExperienceBatch]
    rewarded: bool


class ReinforcementTask(Task[Options]):
    """Trains on the policy's own rollouts. A subclass gives the objective, and `prepare` for the advantages."""

    data_kind, default_lr = "prompt", 2e-6
    eval_metrics: tuple[str, ...] = ("reward", "reward_std", "length", "truncated", "turns")
    rewarded = True

    def __init__(self, options: Options, context: Context) -> None:
        rollout = options.rollout
        off_policy = options.replay.episodes or rollout.max_staleness
        self.correction_cap = rollout.correction_cap or (_OFF_POLICY_CAP if off_policy else None)
        super().__init__(options, context)
        self.trains, self.exact_length = not rollout.only, not rollout.redraws
        self.needs_weightless_copy = context.mesh.layout.splits or rollout.remote
        files = context.files
        self._replay = Replay(options.replay, options.seed, context.mesh.ranks, files)
        self._saved = (
            SavedRollouts(rollout.saved, rollout.temperature, rollout.reuse_routing) if rollout.saved else None
        )
        self._environments = environments_of(rollout, files)
        if context.planning:
            return
        self._agent = context.resources.enter_context(closing(Agent(rollout, files))) if rollout.agent else None
        for source in context.corpus.sources if self._agent else ():
            self._agent.check(source.examples[0])  # type: ignore[union-attr]
        context.mesh.ranks.decide(lambda: check_sampler(options))
        self._watchdog = Watchdog(context.resources)
        self._rewards = self._open_rewards(files) if context.mesh.ranks.first and self.rewarded else None
        self.has_reward_model = context.mesh.ranks.decide(lambda: bool(self._rewards and self._rewards.has_model))
        if options.eval.samples > 1:
            self.eval_metrics += ("pass@1", f"pass@{options.eval.samples}")

    def _open_rewards(self, files: UserFiles) -> Rewards | None:
        """The reward functions, checked against each data source's columns; None where the run needs none."""
        options, context, corpus = self.options, self.context, self.context.corpus
        rewarded = [source for source in corpus.sources if source.role != "train" or not self._saved]
        own = options.rollout.environment or options.rollout.agent
        if not (rewarded or corpus.valid or corpus.test) or (own and not options.reward):
            return None
        require(options.reward, "--reward is missing. Give a built-in's name, a reward model, or FILE.py:FUNCTION.")
        rewards = Rewards(
            options.reward,
            files,
            timeout=options.rollout.reward_timeout,
            device=context.device,
            check_stop=context.check_stop,
            offload=options.offload,
            quantize=options.quantize,
            commits=context.commits,
            watchdog=self._watchdog,
        )
        for source in rewarded:
            rewards.check(with_pictures(source.examples[0], corpus.config.images))
        require(not (rewards.has_model and corpus.has_images), "The data has images, and a reward model reads text.")
        return rewards

    def objectives(self) -> dict[str, Objective]:
        """The loss of each model that trains."""
        return {POLICY: self.objective}

    def identity(self) -> dict[str, str]:
        modes = {
            "--rollout.only": str(not self.trains),
            "--rollout.temperature": str(float(self.options.rollout.temperature)),
        }
        if self._saved:
            return self._objective_identity() | modes | {"--rollout.saved": self._saved.identity}
        return super().identity() | modes | {"--rollout.saved": "off"}

    def steps_in(self, epochs: int) -> int | None:
        steps = self._saved.steps_in(epochs) if self._saved else super().steps_in(epochs)
        return steps and steps * self.options.rollout.passes

    def models(self, builder: ModelBuilder) -> dict[str, ModelRole]:
        roles = super().models(builder) if self.trains else {POLICY: ModelRole(builder.start)}
        return {name: replace(role, temperature=self.options.rollout.temperature) for name, role in roles.items()}

    def longest_sample(self) -> int:
        return super().longest_sample() + self.options.rollout.max_new_tokens

    def training(self, models: LoadedModels) -> Training:
        context, options = self.context, self.options
        collector: Collector
        if self._saved:
            collector, evaluate, callbacks = self._saved, self.evaluator(models), dict[str, Callback]()
        else:
            actor, callbacks = self._open_actor(models)
            feed = context.corpus.feed(options.batch_size)
            collector = RolloutGenerator(feed, actor, options.rollout, options.sync.every)
            evaluate = partial(self._measure, models, actor)
        episodes = Episodes(
            collector,
            _Algorithm(self.objectives(), partial(self.prepare, models), self.rewarded),
            self._replay,
            options.rollout,
            context.state,
            context.callbacks,
            before_training=models.offload.train,
        )
        own = {"rollouts": RolloutFiles(episodes), "stuck": self._watchdog} if context.mesh.ranks.first else {}
        return Training(episodes, evaluate, callbacks | own)

    def evaluator(self, models: LoadedModels) -> Evaluator:
        actor = cache(lambda: self._open_actor(models)[0])  # a run on saved rollouts may never need a sampler
        return lambda examples: self._measure(models, actor(), examples)

    def _measure(self, models: LoadedModels, actor: Actor, prompts: Sequence[Example]) -> Measured:
        groups, logged = actor.evaluate(prompts, self.options.eval.samples)
        metrics = {**logged, "examples": len(groups), **self.measure(models, groups)}
        return Measured(metrics, [vars(rollout) for group in groups for rollout in group])

    def measure(self, models: LoadedModels, groups: Sequence[Group]) -> dict[str, float]:
        """The metrics of an evaluation's rollouts."""
        options = self.options.eval
        return summarise(groups) | (pass_rates(groups, options.pass_reward) if options.samples > 1 else {})

    def prepare(self, models: LoadedModels, groups: Sequence[Group], *, at_once: bool) -> ExperienceBatch:
        """A step's rollouts with their advantages. With `at_once`, the weights will not move before that step."""
        raise NotImplementedError

    def unmasked(self, rollout: Rollout) -> bool:
        return bool(rollout.tokens) and not (rollout.truncated and self.options.rollout.mask_truncated)

    def ratio_columns(self, models: LoadedModels, rollouts: Sequence[Rollout], *, at_once: bool) -> dict[str, Tensor]:
        """The old log-probs that `ClippedPolicyLoss` takes its importance ratios against."""
        columns = {"sampled": torch.tensor([logprob for rollout in rollouts for logprob in rollout.logprobs])}
        if self.correction_cap is not None and not at_once:
            columns["proximal"] = models.read(POLICY, examples_of(rollouts))
        return columns

    def _open_actor(self, models: LoadedModels) -> tuple[Actor, dict[str, Callback]]:
        """What generates and rewards rollouts, and any callbacks that go with it."""
        context, rollout, tokenizer = self.context, self.options.rollout, self.context.tokenizer
        policy: Model = models.engine.models[POLICY].model
        stops = stop_tokens(policy, tokenizer)
        sampling, decode = rollout.sampling(stops), Decoder(tokenizer, stops)
        for source in () if self._agent else context.corpus.sources:
            warn_if_untemplated(tokenizer, source.examples[0].prompt, "pass --data.chat_prompts true")
        backend, gap = open_backend(self.options, context, models, sampling, self._environments)
        giver, journal = "agent" if self._agent else "environment", self._journal()
        scorer = Scorer(
            self._rewards, decode, context.state, rollout.reward_each_group, giver, context.corpus.config.images
        )
        of_run = (context.state, context.timers, self.options.seed, context.mesh.ranks)
        dialogues = self._dialogues(decode, stops, shape_of(policy.config).context)
        actor = Actor(backend, sampling, dialogues, rollout.multi_turn, scorer, journal, decode, *of_run)
        return actor, {name: each for name, each in (("gap", gap), ("journal", journal)) if each}

    def _dialogues(
        self, decode: Decoder, stops: tuple[int, ...], longest: int | None
    ) -> Callable[[Example, int, Sampling], Playable]:
        rollout, renderer, agent = self.options.rollout, TurnRenderer(self.context.corpus.config.renderer), self._agent
        if agent:
            conversation = partial(Conversation, renderer, decode, stops, longest)
            return lambda example, seed, sampling: AgentDialogue(example, seed, agent, conversation, sampling)
        limits = (rollout.max_turns, rollout.max_new_tokens, longest)
        multi_turn = MultiTurn(self._environments, renderer, decode, stops, *limits) if self._environments else None
        return lambda example, seed, sampling: Dialogue(example, seed, multi_turn)

    def _journal(self) -> Journal | None:
        context = self.context
        if context.folder is None or not context.mesh.ranks.first:
            return None
        return Journal(context.folder, context.basis(), self.options.save.keep)


def examples_of(rollouts: Sequence[Rollout]) -> list[Example]:
    return [rollout.example() for rollout in rollouts]
