"""Cuts a run's options down to those of a trial, which takes a few steps on a few examples."""

import zlib
from dataclasses import replace

from treadle.data.corpus import Corpus
from treadle.inference.options import SyncOptions
from treadle.loop.options import EvalOptions, SaveOptions
from treadle.model.options import ExportOptions
from treadle.report.options import LogOptions, ProfileOptions, WandbOptions
from treadle.run.base_model import model_source
from treadle.run.inputs import task_class
from treadle.tasks.options import LanguageOptions, ReinforcementOptions, is_reinforcement

QUIET = LogOptions(level="error", progress=False, tensorboard=False, peak_tflops=1)

# The second step is observed. New adapters and heads start at zero, so in the first they would hide other gradients.
_STEPS = 3
_EXAMPLES_PER_STEP = 4
_MAX_WINDOW = 512  # tokens of a document
_PROMPTS_PER_STEP = 2
_MAX_GROUP_SIZE = 4
_MAX_NEW_TOKENS = 32
# With these learning rates, weights that are one step old differ from the current ones by more than rounding.
_MIN_LR = 1e-4
_MIN_LORA_LR = 1e-3


def shortened(options: LanguageOptions) -> LanguageOptions:
    """Return options for a few steps with the same model, data, loss and hardware, and no evaluation or upload."""
    data = replace(options.data, valid=None, test=None, valid_share=0.0, test_share=0.0, ramp_steps=0)
    if task_class(options).kind_of_data(options) == "text":
        context = model_source(options).context
        window = data.max_length or context or _MAX_WINDOW
        data = replace(data, max_length=min(window, _MAX_WINDOW))
    min_lr = _MIN_LORA_LR if options.lora.rank else _MIN_LR
    lr = max(options.optim.lr or 0, min_lr)
    options = replace(
        options,
        out=None,
        steps=_STEPS,
        epochs=None,
        stop_after=None,
        batch_size=_EXAMPLES_PER_STEP,
        aux_loss_weight=0.0,
        data=data,
        optim=replace(options.optim, lr=lr, warmup_steps=0, decay_steps=None),
        save=SaveOptions(every_seconds=0),
        eval=EvalOptions(),
        export=ExportOptions(dtype=options.export.dtype),
        log=QUIET,
        wandb=WandbOptions(),
        profile=ProfileOptions(),
    )
    if is_reinforcement(options):
        return _with_short_episodes(options)
    return options


def with_short_windows(options: LanguageOptions, corpus: Corpus) -> LanguageOptions:
    """Return the options with any documents among the corpus's chats cut into windows that a trial can afford."""
    window = corpus.config.document_window
    if window is None or not any(source.streamed or source.has_document_windows for source in corpus.train):
        return options
    return replace(options, data=replace(options.data, window=min(window, _MAX_WINDOW)))


def _with_short_episodes(options: ReinforcementOptions) -> ReinforcementOptions:
    """Return the options with few and short rollouts, which are sampled in the trainer."""
    rollout = options.rollout.in_process()  # a server would be left with the trial's weights
    max_new_tokens = rollout.max_new_tokens
    if not (rollout.tools or rollout.environment):  # a reply that is cut short could never call a tool or end its turn
        max_new_tokens = min(max_new_tokens, _MAX_NEW_TOKENS)
    group_size = max(rollout.group_size, 2)
    rollout = replace(
        rollout,
        group_size=min(group_size, _MAX_GROUP_SIZE),
        max_new_tokens=max_new_tokens,
        steps_per_episode=min(rollout.steps_per_episode, 2),
        passes=min(rollout.passes, 2),
        mask_truncated=False,
        only=False,
    )
    first_episode_steps = rollout.steps_per_episode * rollout.passes
    return replace(
        options,
        steps=first_episode_steps + 2,  # so the step before the last, which is observed, begins the second episode
        batch_size=_PROMPTS_PER_STEP,
        reward=_rewards_with_tie_breaker(options),
        rollout=rollout,
        sync=SyncOptions(),
    )


def _rewards_with_tie_breaker(options: ReinforcementOptions) -> list[object] | None:
    """Return the run's rewards followed by `tie_breaker`, or None if the run learns from no reward."""
    if options.task == "distill" or not (options.reward or options.rollout.environment):
        return None
    given = options.reward if isinstance(options.reward, list | tuple) else [options.reward]
    rewards: list[object] = [reward for reward in given if reward]
    rewards.append(tie_breaker)
    return rewards


def tie_breaker(completion_ids: list[list[int]], **columns: object) -> list[float]:
    """Return a reward that differs between any two replies. Short replies often all fail, which leaves no gradient."""
    return [zlib.crc32(str(ids).encode()) / 2**32 for ids in completion_ids]
