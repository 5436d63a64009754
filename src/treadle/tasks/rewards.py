"""Loads the rewards that `--reward` and `--eval.reward` name, for a task."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager

from treadle.data.sample import Example
from treadle.engine.hardware import choose_dtype
from treadle.errors import renaming_flags
from treadle.rollout.rewards.combined import Rewards
from treadle.rollout.rewards.judge.journal import VerdictJournal
from treadle.rollout.scoring import check_prompts
from treadle.tasks.context import Context
from treadle.tasks.options import GenerativeOptions

PromptSets = Iterable[Sequence[Example]]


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
    """Do as `load_rewards` does, for `--eval.reward`."""
    timeout = options.eval.reward_timeout
    with naming_eval_flags():
        return load_rewards(
            options.eval.reward, options, context, timeout=timeout, verdicts=verdicts, prompt_sets=prompt_sets
        )


def naming_eval_flags() -> AbstractContextManager[None]:
    """Return a context in which a reward's errors name the flags of `--eval.reward`, and not those of `--reward`."""
    return renaming_flags({"--reward": "--eval.reward", "--rollout.reward_timeout": "--eval.reward_timeout"})
