"""Defines `ReinforcementTask`, which puts together all of an RL task except for its advantages and its loss."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import PreTrainedModel

from treadle.data.sample import Example
from treadle.errors import require
from treadle.inference.stops import stop_tokens
from treadle.inference.text import Decoder
from treadle.loop.callback import Callback
from treadle.model.backbone import POLICY
from treadle.model.objective import Objective
from treadle.model.shape import shape_of
from treadle.rollout.actor import EVALUATION_ROLLOUTS, Actor
from treadle.rollout.episodes import Episodes, RolloutSource
from treadle.rollout.experience import Algorithm, ExperienceBatch
from treadle.rollout.failures import Failures, require_some_success
from treadle.rollout.files import RolloutFiles
from treadle.rollout.generation import RolloutGenerator
from treadle.rollout.journal import Journal
from treadle.rollout.masks import MaskReplay
from treadle.rollout.metrics import evaluation_metric_names, summarise_evaluation
from treadle.rollout.replay import Replay
from treadle.rollout.rewards.combined import Rewards
from treadle.rollout.rewards.judge.journal import VerdictJournal
from treadle.rollout.rollout import Group, Rollout, rollouts_in
from treadle.rollout.rows import to_row
from treadle.rollout.saved import SavedRollouts
from treadle.rollout.scoring import Scorer
from treadle.tasks.context import Context
from treadle.tasks.models import LoadedModels, ModelBuilder, ModelRole
from treadle.tasks.options import ReinforcementOptions
from treadle.tasks.rewards import load_eval_rewards, load_rewards, naming_eval_flags
from treadle.tasks.rl.backends import check_backend, open_backend, server_gap_check
from treadle.tasks.rl.dialogues import Dialogues
from treadle.tasks.task import Evaluator, Measured, Task, Training

Options = TypeVar("Options", bound=ReinforcementOptions)

_DEFAULT_OFF_POLICY_CAP = 2.0


class ReinforcementTask(Task[Options]):
    """Trains on the policy's own rollouts. A subclass gives `make_experience`, for the advantages, and the loss."""

    data_kind = "prompt"
    default_lr = 2e-6
    eval_metrics: tuple[str, ...] = ("failed", "turns")  # The constructor adds those that any rewards give.
    uses_rewards = True

    def __init__(self, options: Options, context: Context) -> None:
        self.correction_cap = _correction_cap(options)  # `Task.__init__` makes the objective, which needs this.
        super().__init__(options, context)
        rollout = options.rollout
        ranks = context.mesh.ranks
        self.trains = not rollout.only
        self.exact_length = not (rollout.redraws or rollout.skip_settled)
        self.needs_weightless_copy = context.mesh.layout.splits or rollout.remote
        if self.uses_rewards:
            self.eval_metrics = evaluation_metric_names(options.eval.samples) + self.eval_metrics
        if isinstance(rollout.environment, Mapping):
            self.eval_metrics += tuple(f"environments/{name}" for name in rollout.environment)

        self._replay = Replay(options.replay, seed=options.seed, ranks=ranks, files=context.files)
        self._saved: SavedRollouts | None = None
        if rollout.saved:
            self._saved = SavedRollouts(
                rollout.saved, temperature=rollout.temperature, needs_routing=rollout.reuse_routing
            )
            self._saved.require_images(context.tokenizer)
        self._dialogues = Dialogues(
            rollout, context, episode_rollouts=_episode_rollouts(options), sandbox=options.sandbox
        )
        self._dialogue_reward_name = "agent" if rollout.agent else "environment"
        self._failures = Failures(reward=rollout.failure_reward, column=f"reward/{self._dialogue_reward_name}")
        self._masks: MaskReplay | None = None  # It needs the loaded policy.
        self._rewards: Rewards | None = None  # Only the first rank computes rewards.
        self._eval_rewards: Rewards | None = None  # Those of `--eval.reward` take their place in evaluations.
        self._verdicts = VerdictJournal(context.folder, kept_checkpoints=options.save.keep)
        if not context.planning:
            ranks.run_on_first(partial(check_backend, options))
            if ranks.first and self.uses_rewards:
                self._rewards = self._load_rewards()
            if ranks.first and options.eval.reward is not None:
                held_out = [*context.corpus.valid.values(), *context.corpus.test.values()]
                self._eval_rewards = load_eval_rewards(options, context, verdicts=self._verdicts, prompt_sets=held_out)
            self.has_reward_model = ranks.run_on_first(lambda: any(rewards.has_model for rewards in self._all_rewards))

    @property
    def _all_rewards(self) -> list[Rewards]:
        return [rewards for rewards in (self._rewards, self._eval_rewards) if rewards is not None]

    def _load_rewards(self) -> Rewards | None:
        """Load what `--reward` names, and check it against the data's columns. Return None if the run needs none."""
        options = self.options
        corpus = self.context.corpus
        prompt_sets = []
        only_evaluates = self.context.folder is None and options.eval.reward is not None  # as in `treadle eval`
        if self._saved is None and not only_evaluates:  # Saved rollouts have their rewards.
            prompt_sets += [source.examples for source in corpus.train]
        if options.eval.reward is None:
            prompt_sets += [*corpus.valid.values(), *corpus.test.values()]
        if not prompt_sets:
            return None
        dialogues_give_rewards = options.rollout.environment or options.rollout.agent
        if dialogues_give_rewards and not options.reward:
            return None

        require(options.reward, "--reward is missing. Give a built-in's name, a reward model, or FILE.py:FUNCTION.")
        timeout = options.rollout.reward_timeout
        return load_rewards(
            options.reward, options, self.context, timeout=timeout, verdicts=self._verdicts, prompt_sets=prompt_sets
        )

    def identity(self) -> dict[str, str]:
        flags = {
            "--rollout.only": str(not self.trains),
            "--rollout.temperature": str(float(self.options.rollout.temperature)),
            "--rollout.schema": self._dialogues.schema_identity,
        }
        if self._saved is not None:  # The saved rollouts take the place of the training data.
            return self._objective_identity() | flags | {"--rollout.saved": self._saved.identity}
        return super().identity() | flags | {"--rollout.saved": "off"}

    def steps_in(self, epochs: int) -> int | None:
        passes = self.options.rollout.passes
        if self._saved is not None:
            return epochs * self._saved.steps_per_epoch * passes
        batch_count = super().steps_in(epochs)
        if batch_count is None:
            return None
        return batch_count * passes

    def models(self, builder: ModelBuilder) -> dict[str, ModelRole]:
        roles = {POLICY: ModelRole(builder.start)}
        if self.trains:
            roles = super().models(builder)
        return {name: replace(role, temperature=self.options.rollout.temperature) for name, role in roles.items()}

    def longest_sample(self) -> int:
        return super().longest_sample() + self.options.rollout.max_new_tokens

    def objectives(self) -> dict[str, Objective]:
        """Return the loss of each model that trains."""
        return {POLICY: self.objective}

    def make_experience(
        self, models: LoadedModels, groups: Sequence[Group], *, strictly_on_policy: bool
    ) -> ExperienceBatch:
        """Return one step's rollouts with their advantages, and with every other column that the loss reads.

        `strictly_on_policy` says that these groups are trained on only once, and before any other update.
        """
        raise NotImplementedError

    def training(self, models: LoadedModels) -> Training:
        context = self.context
        options = self.options
        source: RolloutSource[Any]
        callbacks: dict[str, Callback] = {}
        if self._saved is not None:
            source = self._saved
            evaluate = self.evaluator(models)
        else:
            actor, callbacks = self._open_actor(models)
            feed = context.corpus.feed(options.batch_size)
            source = RolloutGenerator(feed, actor, options.rollout, sync_every=options.sync.every)
            evaluate = partial(self._evaluate_with, actor, models)

        algorithm = Algorithm(
            make_experience=partial(self.make_experience, models),
            objectives=self.objectives(),
            masks=self.masks(models),
            uses_rewards=self.uses_rewards,
        )
        episodes = Episodes(
            source=source,
            algorithm=algorithm,
            replay=self._replay,
            options=options.rollout,
            state=context.state,
            callbacks=context.callbacks,
            before_training=models.offload.for_training,
        )
        if context.mesh.ranks.first:
            callbacks["rollouts"] = RolloutFiles(episodes)
        if any(rewards.judges for rewards in self._all_rewards):
            callbacks["verdicts"] = self._verdicts
        return Training(
            source=episodes, evaluate=evaluate, callbacks=callbacks, check_result=self._failures.check_whole_run
        )

    def _open_actor(self, models: LoadedModels) -> tuple[Actor, dict[str, Callback]]:
        """Return the actor that samples and scores rollouts, and the callbacks that a training run needs with it."""
        context = self.context
        options = self.options
        policy: PreTrainedModel = models.engine.models[POLICY].model
        stops = stop_tokens(policy, context.tokenizer)
        sampling = options.rollout.sampling(stops)
        decode = Decoder(context.tokenizer, stops)
        images = context.corpus.config.images

        callbacks: dict[str, Callback] = {}
        gap_check = server_gap_check(options, context, models, sampling)
        if gap_check is not None:
            callbacks["gap"] = gap_check
        journal = None
        if context.folder is not None and context.mesh.ranks.first:
            checksum = context.updates_checksum()
            journal = Journal(context.folder, settings_checksum=checksum, kept_checkpoints=options.save.keep)
            callbacks["journal"] = journal

        scorer = Scorer(
            rewards=self._rewards,
            by_group=options.rollout.reward_each_group,
            dialogue_reward_name=self._dialogue_reward_name,
            decode=decode,
            images=images,
            state=context.state,
        )
        actor = Actor(
            backend=open_backend(
                options, context, models, environments=self._dialogues.environments, gap_check=gap_check
            ),
            sampling=sampling,
            make_dialogue=self._dialogues.factory(decode, context_length=shape_of(policy.config).context),
            release_environment=self._dialogues.instances.release,
            waves=self._dialogues.waves,
            evaluation_rollouts=_evaluation_rollouts(options),
            scorer=scorer,
            failures=self._failures,
            journal=journal,
            decode=decode,
            images=images,
            state=context.state,
            timers=context.timers,
            seed=options.seed,
            ranks=context.mesh.ranks,
        )
        return actor, callbacks

    def evaluator(self, models: LoadedModels) -> Evaluator:
        """Return an evaluator that opens its sampler at first use, since a run on saved rollouts may never need one."""
        open_actor = cache(partial(self._open_actor, models))

        def evaluate(prompts: Sequence[Example]) -> Measured:
            actor, _ = open_actor()
            return self._evaluate_with(actor, models, prompts)

        return evaluate

    def _evaluate_with(self, actor: Actor, models: LoadedModels, prompts: Sequence[Example]) -> Measured:
        with ExitStack() as stack:
            if self.options.eval.reward is not None:
                actor = replace(actor, scorer=replace(actor.scorer, rewards=self._eval_rewards))
                stack.enter_context(naming_eval_flags())
            scored = actor.evaluate(prompts, group_size=self.options.eval.samples)
        groups = scored.groups
        if self.context.folder is None:  # This is `treadle eval`. A run that trains may recover from such a result.
            require_some_success(groups)
        metrics = {**scored.logged_metrics, "examples": len(groups), **self.evaluation_metrics(models, groups)}
        return Measured(metrics=metrics, replies=[to_row(rollout) for rollout in rollouts_in(groups)])

    def evaluation_metrics(self, models: LoadedModels, groups: Sequence[Group]) -> dict[str, float]:
        """Return the metrics of an evaluation's rollouts."""
        return summarise_evaluation(groups, self.options.eval.pass_reward)

    def masks(self, models: LoadedModels) -> MaskReplay:
        """Return what turns rollouts into the examples that a model reads, under the grammars that they had."""
        if self._masks is None:
            self._masks = MaskReplay(models.engine.models[POLICY].model, self.context.tokenizer)
        return self._masks

    def is_trainable(self, rollout: Rollout) -> bool:
        """Return whether the rollout has sampled tokens, and `--rollout.mask_truncated` does not leave it out."""
        if rollout.truncated and self.options.rollout.mask_truncated:
            return False
        return bool(rollout.tokens)

    def old_logprob_columns(
        self, models: LoadedModels, rollouts: Sequence[Rollout], *, strictly_on_policy: bool
    ) -> dict[str, Tensor]:
        """Return the log-probs against which `ClippedPolicyLoss` takes its importance ratios.

        The column `sampled` has the sampler's. With a correction cap, `proximal` has those of the policy as it is now,
        unless it is `strictly_on_policy`: then the loss's own forward pass gives the same ones.
        """
        sampled = list(chain.from_iterable(rollout.logprobs for rollout in rollouts))
        columns = {"sampled": torch.tensor(sampled)}
        if self.correction_cap is not None and not strictly_on_policy:
            columns["proximal"] = models.read(POLICY, self.masks(models).examples(rollouts))
        return columns


def _evaluation_rollouts(options: ReinforcementOptions) -> int:
    """Return how many rollouts an evaluation starts at a time."""
    rollout = options.rollout
    if not rollout.environment:
        return EVALUATION_ROLLOUTS
    # Each instance may hold one of a server's few sessions, so an evaluation needs no more of them than an episode.
    return min(_episode_rollouts(options), EVALUATION_ROLLOUTS)


def _episode_rollouts(options: ReinforcementOptions) -> int:
    return options.batch_size * options.rollout.steps_per_episode * options.rollout.group_size


def _correction_cap(options: ReinforcementOptions) -> float | None:
    """Return the cap of truncated importance sampling, which by default is used only where rollouts are off-policy."""
    if options.rollout.correction_cap is not None:
        return options.rollout.correction_cap
    if options.replay.episodes or options.rollout.max_staleness:
        return _DEFAULT_OFF_POLICY_CAP
    return None
