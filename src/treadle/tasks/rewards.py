"""Loads the rewards that `--reward` and `--eval.reward` name, for a task."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

import torch

from treadle.data.sample import Example
from treadle.engine.hardware import choose_dtype
from treadle.engine.randomness import seeded
from treadle.errors import TreadleError, renaming_flags
from treadle.rollout.rewards.built_in import ANSWER_COLUMNS
from treadle.rollout.rewards.combined import Rewards
from treadle.rollout.rewards.function import first_value
from treadle.rollout.rewards.images import with_pictures
from treadle.rollout.rewards.judge.journal import VerdictJournal
from treadle.rollout.scoring import check_prompts
from treadle.tasks.context import Context
from treadle.tasks.options import GenerativeOptions, is_reinforcement

PromptSets = Iterable[Sequence[Example]]

_STAND_IN_REPLY = "I do not know."  # for trying a reward function on a row that has no answer


def load_rewards(
    spec: object,
    options: GenerativeOptions,
    context: Context,
    *,
    timeout: float,
    verdicts: VerdictJournal,
    prompt_sets: PromptSets,
) -> Rewards:
    """Load what `spec` names, and refuse any prompts that it could not score. Only the first rank needs rewards."""
    rewards = Rewards(
        spec,
        context.files,
        timeout=timeout,
        device=context.device,
        check_stop=context.check_stop,
        offload=getattr(options, "offload", False),
        quantize=options.quantize,
        commits=context.commits,
        dtype=choose_dtype(options.precision, context.device),
        judge=options.judge,
        verdicts=verdicts,
        sandbox=options.sandbox,
    )
    for prompts in prompt_sets:
        check_prompts(rewards, prompts, context.corpus.config.images)
    return rewards


def load_eval_rewards(
    options: GenerativeOptions, context: Context, *, verdicts: VerdictJournal, prompt_sets: PromptSets
) -> Rewards:
    """Do as `load_rewards` does, for `--eval.reward`. In a training run, also try its functions once."""
    timeout = options.eval.reward_timeout
    prompt_sets = list(prompt_sets)
    # Only a real rollout has the turns and the environment that a function for several turns may read.
    is_multi_turn = is_reinforcement(options) and options.rollout.multi_turn
    with naming_eval_flags():
        rewards = load_rewards(
            options.eval.reward, options, context, timeout=timeout, verdicts=verdicts, prompt_sets=prompt_sets
        )
        if prompt_sets and context.folder is not None and not is_multi_turn:
            _try_functions(rewards, prompt_sets[0][0], context)
    return rewards


def _try_functions(rewards: Rewards, prompt: Example, context: Context) -> None:
    """Show a function's fault before training, since the first evaluation may come only after all of it."""
    answer = first_value(prompt.columns, ANSWER_COLUMNS)
    reply = _STAND_IN_REPLY if answer is None else str(answer)
    tokens = context.tokenizer.encode(reply, add_special_tokens=False)
    state = replace(context.state, max_steps=context.state.max_steps or 1)  # A function may divide by this.
    try:
        with seeded(0, torch.device("cpu")):  # The function must not use the run's random state.
            rewards.try_functions(with_pictures(prompt, context.corpus.config.images), reply, tokens, state)
    except TreadleError as error:
        error.args = (f"--eval.reward was tried before training, with the reply {reply!r:.80}. {error}",)
        raise


def naming_eval_flags() -> AbstractContextManager[None]:
    """Return a context in which a reward's errors name the flags of `--eval.reward`, and not those of `--reward`."""
    return renaming_flags({"--reward": "--eval.reward", "--rollout.reward_timeout": "--eval.reward_timeout"})
