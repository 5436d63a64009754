"""Implements `--eval.reward` in tasks such as SFT, which have RL's actor sample and score their held-out prompts."""

from collections.abc import Sequence
from contextlib import closing
from typing import get_args

from treadle.data.held_out_prompts import Role, held_out_prompts
from treadle.data.sample import Example
from treadle.errors import require
from treadle.inference.requests import Sampling
from treadle.inference.stops import stop_tokens
from treadle.inference.text import Decoder
from treadle.loop.callback import Callback
from treadle.model.backbone import POLICY
from treadle.rollout.actor import EVALUATION_ROLLOUTS, Actor
from treadle.rollout.backends.in_process import InProcessBackend
from treadle.rollout.background import BackgroundLoop
from treadle.rollout.dialogue import SingleTurnDialogue
from treadle.rollout.failures import Failures
from treadle.rollout.metrics import summarise_evaluation
from treadle.rollout.rewards.built_in import ANSWER_COLUMNS
from treadle.rollout.rewards.combined import Rewards
from treadle.rollout.rewards.items import judge_models
from treadle.rollout.rewards.judge.journal import VerdictJournal
from treadle.rollout.rollout import rollouts_in
from treadle.rollout.rows import to_row
from treadle.rollout.scoring import Scorer
from treadle.tasks.context import Context
from treadle.tasks.models import LoadedModels
from treadle.tasks.options import GenerativeOptions
from treadle.tasks.rewards import load_eval_rewards, naming_eval_flags
from treadle.tasks.rl.backends import policy_sampler
from treadle.tasks.task import Evaluator, Measured


class ScoredReplies:
    """Has the prompts of the held-out data, and their rewards. It refuses bad ones before the policy is loaded."""

    def __init__(self, options: GenerativeOptions, context: Context) -> None:
        self._options = options
        self._context = context
        self.prompts: dict[tuple[Role, str], list[Example]] = {}  # by role and name, for each set that has any
        for role in get_args(Role):
            prompt_sets = held_out_prompts(
                context.corpus, role, max_examples=options.eval.max_examples, answer_columns=ANSWER_COLUMNS
            )
            require(
                not prompt_sets or any(prompt_sets.values()),
                f"--eval.reward needs prompts to reply to, and the {role} data has only whole texts, or replies that "
                f"are labelled bad. Pass chats, or prompts with their right replies, as --data.{role}.",
            )
            self.prompts |= {(role, name): prompts for name, prompts in prompt_sets.items() if prompts}
        self._verdicts = VerdictJournal(context.folder, kept_checkpoints=options.save.keep)
        self.callbacks: dict[str, Callback] = {}
        if judge_models(options.eval.reward) and context.mesh.ranks.first:
            self.callbacks["verdicts"] = self._verdicts
        self._rewards: Rewards | None = None  # Only the first rank computes rewards.
        context.mesh.ranks.run_on_first(self._load_rewards)

    def _load_rewards(self) -> None:
        self._rewards = load_eval_rewards(
            self._options, self._context, verdicts=self._verdicts, prompt_sets=self.prompts.values()
        )

    def evaluator(self, models: LoadedModels) -> Evaluator:
        """Return the function that samples and scores the replies to one set of `prompts`."""
        actor = self._actor(models)
        options = self._options.eval

        def evaluate(prompts: Sequence[Example]) -> Measured:
            with naming_eval_flags():
                scored = actor.evaluate(prompts, group_size=options.samples)
            metrics = summarise_evaluation(scored.groups, options.pass_reward) | scored.logged_metrics
            kept_groups = scored.groups[: options.replies or None]
            return Measured(metrics=metrics, replies=[to_row(rollout) for rollout in rollouts_in(kept_groups)])

        return evaluate

    def _actor(self, models: LoadedModels) -> Actor:
        """Return an actor for single replies, which have no environment, cannot fail, and are in no journal."""
        context = self._context
        stops = stop_tokens(models.engine.models[POLICY].model, context.tokenizer)
        decode = Decoder(context.tokenizer, stops)
        images = context.corpus.config.images
        backend = InProcessBackend(
            sampler=policy_sampler(context, models),
            background=context.resources.enter_context(closing(BackgroundLoop(context.check_stop))),
            ranks=context.mesh.ranks,
            multi_turn=False,
            lockstep=True,
        )
        return Actor(
            backend=backend,
            sampling=Sampling(max_new_tokens=self._options.eval.max_new_tokens, stop_tokens=stops),
            make_dialogue=SingleTurnDialogue,
            release_environment=lambda environment: None,
            waves=lambda dialogues: [dialogues],
            evaluation_rollouts=EVALUATION_ROLLOUTS,
            scorer=Scorer(rewards=self._rewards, decode=decode, images=images, state=context.state),
            failures=Failures(reward=None, column=""),
            journal=None,
            decode=decode,
            images=images,
            state=context.state,
            timers=context.timers,
            seed=self._options.seed,
            ranks=context.mesh.ranks,
        )
