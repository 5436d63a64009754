"""Says, for each flag that acts only in some runs, what a run needs for that flag to have an effect.

A flag that is not named here acts in every run of its task. So do flags that only a GPU or several ranks use, such as
`--parallel.timeout`, because one recipe must serve on every machine. run/flag_effects.py does the refusing.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from treadle.flags import declared_flags
from treadle.rollout.options import PYTHON_TOOL
from treadle.rollout.rewards.items import judge_models, runs_tests
from treadle.tasks.options import (
    Fit,
    GenerativeOptions,
    LanguageOptions,
    ReinforcementOptions,
    RunOptions,
    has_training_data,
    is_reinforcement,
)
from treadle.tasks.registry import DPO, GRPO, KTO, PPO, SFT, Classify, Distill, Pretrain, RewardModel

_COMMIT = re.compile(r"[0-9a-f]{40}")
_VALIDATION = "validation data (--data.valid or --data.valid_share)"


@dataclass(frozen=True, kw_only=True)
class Need:
    """Something that a run must have, or else these flags have no effect."""

    flags: list[str]  # dotted names, in which `*` stands for any text
    met: object  # true if this run has what the flags need
    what: str  # the words that complete "--flag needs ..."


def needs_of(options: RunOptions) -> Iterator[Need]:
    """Yield each need that the options alone decide. run/input_needs.py has those that depend on the model or data."""
    yield from _optimizer_needs(options)
    yield from _reporting_needs(options)
    yield Need(flags=["parallel.schedule"], met=options.parallel.pp > 1, what="--parallel.pp 2 or more")
    yield Need(flags=["eval.pass_reward"], met=options.eval.samples > 1, what="--eval.samples 2 or more")
    yield Need(flags=["eval.benchmark_*"], met=options.eval.benchmarks, what="--eval.benchmarks")
    yield Need(
        flags=["eval.max_new_tokens"],
        met=options.eval.replies or (options.eval.reward and not options.trains_on_rollouts),
        what="--eval.replies or --eval.reward (RL has --rollout.max_new_tokens instead)",
    )
    yield Need(flags=["eval.reward_timeout"], met=options.eval.reward, what="--eval.reward")
    if isinstance(options, Fit):
        yield Need(flags=["export.merged"], met=False, what="a language task with --lora.rank")
    if isinstance(options, LanguageOptions):
        yield from _held_out_needs(options)
        yield from _model_needs(options)
        yield from _data_needs(options)
        yield from _loss_needs(options)
    if isinstance(options, GenerativeOptions):
        yield from _reward_needs(options)
    if isinstance(options, ReinforcementOptions):
        yield from _rollout_needs(options)
        yield from _saved_rollout_needs(options)


def _optimizer_needs(options: RunOptions) -> Iterator[Need]:
    optim = options.optim
    yield Need(flags=["optim.betas", "optim.eps"], met=optim.name != "sgd", what="an --optim.name other than sgd")
    yield Need(
        flags=["optim.momentum"],
        met=optim.name in ("muon", "sgd"),
        what="--optim.name muon or sgd (AdamW has --optim.betas instead)",
    )
    yield Need(flags=["optim.no_decay"], met=optim.weight_decay, what="an --optim.weight_decay above 0")
    yield Need(flags=["optim.wsd_share"], met=optim.schedule == "wsd", what="--optim.schedule wsd")
    yield Need(flags=["optim.floor"], met=optim.schedule != "constant", what="an --optim.schedule other than constant")
    if options.steps is not None:  # Otherwise the run's length is not known until the data has been read.
        yield decay_need(options, length=options.steps)


def decay_need(options: RunOptions, *, length: int | None) -> Need:
    """Return the need of `--optim.decay_steps` in a run of this many steps, which is also that flag's default."""
    return Need(
        flags=["optim.decay_steps"],
        met=options.optim.schedule != "constant" or options.optim.decay_steps == length,
        what="an --optim.schedule other than constant",
    )


def _reporting_needs(options: RunOptions) -> Iterator[Need]:
    wandb = options.wandb
    yield Need(
        flags=["wandb.entity", "wandb.name", "wandb.group", "wandb.tags", "wandb.notes"],
        met=wandb.project or wandb.mode,  # With `--wandb.mode disabled`, the user has switched them off on purpose.
        what="--wandb.project, which turns W&B on",
    )
    yield Need(flags=["profile.*"], met=options.profile.start, what="--profile.start")


def evaluation_needs(options: RunOptions, *, has_valid: bool, has_test: bool) -> Iterator[Need]:
    """Yield the needs of the flags that act on evaluations, for a run with or without validation and test data."""
    evaluation = options.eval
    has_periodic_work = has_valid or evaluation.benchmarks
    for name in ("every_steps", "every_epochs", "every_seconds", "before_training"):
        if getattr(evaluation, name):  # An interval of 0 asks for no evaluation, and gets none.
            yield Need(flags=[f"eval.{name}"], met=has_periodic_work, what=_VALIDATION)
    yield Need(flags=["eval.patience", "save.best", "save.best_mode"], met=has_valid, what=_VALIDATION)
    if options.export.best:
        yield Need(flags=["export.best"], met=has_valid, what=_VALIDATION)
    held_out = "held-out data (--data.valid, --data.valid_share or --data.test)"
    yield Need(flags=["eval.max_examples"], met=has_periodic_work or has_test, what=held_out)
    yield Need(flags=["eval.replies", "eval.samples", "eval.reward"], met=has_valid or has_test, what=held_out)


def eval_command_needs(options: LanguageOptions) -> Iterator[Need]:
    """Yield the needs of the flags that act in a run's training, and could be taken to act in `treadle eval` too."""
    if not is_reinforcement(options):
        return
    yield Need(
        flags=["rollout.temperature", "rollout.top_k", "rollout.top_p"],
        met=options.eval.samples > 1,
        what="--eval.samples 2 or more, since an evaluation with one sample is greedy",
    )
    yield Need(
        flags=["rollout.backend", "rollout.url", "rollout.workers"],
        met=False,
        what="a run that trains, since `treadle eval` samples in its own process",
    )


def _has_valid(options: LanguageOptions) -> bool:
    if is_reinforcement(options) and options.rollout.verifiers_valid:
        return True
    return options.data.valid is not None or options.data.valid_share > 0


def _has_test(options: LanguageOptions) -> bool:
    return options.data.test is not None or options.data.test_share > 0


def _held_out_needs(options: LanguageOptions) -> Iterator[Need]:
    has_saved_rollouts = is_reinforcement(options) and options.rollout.saved
    if has_training_data(options) or has_saved_rollouts:  # `treadle plan` also takes a recipe without its data.
        yield from evaluation_needs(options, has_valid=_has_valid(options), has_test=_has_test(options))
    yield Need(
        flags=["eval.benchmarks"],
        met=not isinstance(options, RewardModel | Classify),
        what="a model that predicts tokens, which a reward model or a classifier does not",
    )


def _model_needs(options: LanguageOptions) -> Iterator[Need]:
    is_local = not isinstance(options.model, str | Path) or Path(options.model).expanduser().exists()
    # config.yaml records the commit of a hub model, and must also serve with `--model RUN/model` or a local copy.
    is_recorded = _COMMIT.fullmatch(options.revision or "")
    yield Need(flags=["revision"], met=is_recorded or not is_local, what="a --model on the hub, and this one is local")

    yield Need(flags=["lora.*"], met=options.lora.rank, what="--lora.rank")
    objective_has_reference = getattr(options.objective, "reference", False)
    yield Need(
        flags=["lora.dropout"],
        met=isinstance(options, SFT | Pretrain) and not objective_has_reference,
        what="sft or pretrain with no reference model, since every other run has dropout turned off",
    )


def _data_needs(options: LanguageOptions) -> Iterator[Need]:
    if isinstance(options, Pretrain):
        yield plain_text_need(options)
    yield Need(
        flags=["data.window", "data.document_end"],
        met=isinstance(options, Pretrain | SFT | Distill) and not is_reinforcement(options),
        what="a task that trains on documents, such as sft",
    )
    if isinstance(options, Classify):
        yield Need(
            flags=["data.last_reply_only", "data.chosen_field", "data.rejected_field", "data.image_field"],
            met=False,
            what="another task, since a classifier reads a text whole, with no preference pairs and no images",
        )
    yield Need(flags=["data.label_separator"], met=isinstance(options, Classify), what="`treadle classify`")
    yield Need(flags=["data.chat_prompts"], met=is_reinforcement(options), what="a task that samples rollouts")
    if options.data.chat_prompts is False:
        yield Need(
            flags=["data.chat_prompts"],
            met=not options.data.system,
            what="a run without --data.system, which gives every prompt the chat template",
        )
    yield Need(
        flags=["data.last_reply_only"],
        met=not isinstance(options, RewardModel),
        what="a loss over the replies' tokens, and a reward model always scores only the last reply",
    )
    reads_pairs = isinstance(options, DPO | RewardModel)
    if reads_pairs:
        yield Need(
            flags=["data.response_field", "data.text_field", "data.label_field"],
            met=False,
            what="rows with one reply (a pair has --data.chosen_field and --data.rejected_field instead)",
        )
    yield Need(
        flags=["data.rejected_field"],
        met=reads_pairs or options.data.chosen_field,
        what="a task that reads pairs, which is dpo or reward",
    )
    if is_reinforcement(options):
        yield Need(
            flags=["data.response_field", "data.last_reply_only", "data.label_field"],
            met=False,
            what="a task that trains on the data's replies, and this one samples its own",
        )


def plain_text_need(options: LanguageOptions) -> Need:
    """Return the unmet need of the flags that act on chats, for a run that trains on windows of plain text."""
    flags = ["data.prompt_field", "data.response_field", "data.image_kwargs"]
    for name, effects in declared_flags(options):
        if effects.chat_only:
            flags.append(name)
    return Need(flags=flags, met=False, what="a task that reads chats or prompts, and this run reads plain text")


def _loss_needs(options: LanguageOptions) -> Iterator[Need]:
    replaced_by_objective = []
    if isinstance(options, DPO):
        yield Need(flags=["dpo.margin"], met=options.dpo.loss == "simpo", what="--dpo.loss simpo")
        yield Need(
            flags=["offload"],
            met=options.dpo.needs_reference or options.objective is not None,
            what="a reference model, which --dpo.loss sigmoid and ipo have",
        )
        replaced_by_objective = ["dpo.beta", "dpo.margin", "dpo.sft_weight"]
    elif isinstance(options, KTO):
        replaced_by_objective = ["kto.beta", "kto.good_weight", "kto.bad_weight"]
    elif isinstance(options, GRPO):
        grpo = options.grpo
        yield Need(flags=["grpo.teacher_weight"], met=grpo.teacher, what="--grpo.teacher")
        yield Need(
            flags=["grpo.scale_advantages"],
            met=not grpo.advantages,
            what="treadle's own advantages, which --grpo.advantages replaces",
        )
        replaced_by_objective = ["grpo.clip", "grpo.clip_high", "grpo.loss", "grpo.entropy"]
    elif isinstance(options, PPO):
        replaced_by_objective = ["ppo.clip"]
    elif isinstance(options, Distill):
        yield Need(
            flags=["rollout.correction_cap"], met=False, what="grpo or ppo, whose losses have importance weights"
        )
        replaced_by_objective = ["distill.divergence", "distill.temperature"]
    yield Need(
        flags=replaced_by_objective,
        met=options.objective is None,
        what="the task's own loss, which --objective replaces",
    )


def _rollout_needs(options: ReinforcementOptions) -> Iterator[Need]:
    if not options.trains_on_rollouts:
        yield Need(flags=["rollout.*", "replay.*", "sync.*"], met=False, what="--distill.on_policy")
        return
    rollout = options.rollout
    yield Need(
        flags=["guard.spike_deviations"],
        met=isinstance(options, Distill) or not options.guard.spike_deviations,
        what="a task without rewards, since the loss of RL is never checked for spikes",
    )
    yield Need(flags=["rollout.reward_timeout"], met=options.reward, what="--reward")
    yield Need(flags=["rollout.reward_each_group"], met=options.all_rewards or rollout.multi_turn, what="--reward")
    yield Need(
        flags=["replay.start", "replay.groups", "replay.pick"], met=options.replay.episodes, what="--replay.episodes"
    )

    yield Need(
        flags=["rollout.max_turns"],
        met=(rollout.tools or rollout.environment) and not rollout.uses_endpoint,
        what="--rollout.tools or --rollout.environment (an agent or verifiers has --rollout.max_calls instead)",
    )
    yield Need(
        flags=["rollout.tool_timeout"],
        met=rollout.multi_turn,
        what="--rollout.tools, --rollout.environment or --rollout.agent",
    )
    yield Need(
        flags=["rollout.failure_reward"],
        met=(rollout.agent or rollout.environment) and not isinstance(options, Distill),
        what="grpo or ppo with --rollout.agent or --rollout.environment, since no other rollout can fail",
    )
    yield Need(flags=["rollout.agent_host", "rollout.max_calls"], met=rollout.uses_endpoint, what="--rollout.agent")
    yield Need(
        flags=[
            "rollout.verifiers_config",
            "rollout.verifiers_valid",
            "rollout.verifiers_tasks",
            "rollout.verifiers_concurrency",
        ],
        met=rollout.verifiers_name,
        what="--rollout.environment verifiers:NAME",
    )

    yield Need(
        flags=["sync.*", "rollout.server_timeout"], met=rollout.remote, what="--rollout.workers or --rollout.url"
    )
    yield Need(flags=["sync.bucket_mb"], met=rollout.workers, what="--rollout.workers")
    yield Need(flags=["rollout.max_gap"], met=rollout.url, what="a server at --rollout.url")
    yield Need(
        flags=["rollout.cache_gb"],
        met=not rollout.url,
        what="treadle's own sampler, since a server sizes its own cache",
    )


def _reward_needs(options: GenerativeOptions) -> Iterator[Need]:
    flag = "--reward" if is_reinforcement(options) else "--eval.reward"
    yield Need(flags=["judge.*"], met=judge_models(options.all_rewards), what=f"{flag} judge:MODEL")
    yield Need(flags=["judge.concurrency"], met=options.judge.url, what="--judge.url")
    yield Need(
        flags=["judge.mode"],
        met=is_reinforcement(options) and judge_models(options.reward),
        what="a judge as RL's --reward, since an evaluation has each reply scored alone",
    )
    if not is_reinforcement(options):
        yield Need(flags=["sandbox.*"], met=runs_tests(options.all_rewards), what="--eval.reward tests")
        return
    yield Need(flags=["judge.mode"], met=options.rollout.group_size > 1, what="a --rollout.group_size of at least 2")
    yield Need(
        flags=["sandbox.*"],
        met=runs_tests(options.all_rewards) or PYTHON_TOOL in options.rollout.tool_sources,
        what="--reward tests or --rollout.tools python",
    )


def _saved_rollout_needs(options: ReinforcementOptions) -> Iterator[Need]:
    """Yield the needs that a run fails if it only saves rollouts, or only trains on saved ones."""
    rollout = options.rollout
    # config.yaml fills in --optim.lr and --optim.decay_steps for every run, so those two are left out here.
    optimizer = ["name", "weight_decay", "clip_norm", "betas", "eps", "momentum", "freeze", "no_decay", "lr_scale"]
    training = [f"optim.{name}" for name in optimizer]
    training += ["grpo.*", "ppo.*", "replay.*", "export.*", "rollout.correction_cap", "rollout.mask_truncated"]
    yield Need(flags=training, met=not rollout.only, what="a run that trains, and --rollout.only does not")

    sampling = "a run that samples its rollouts, and --rollout.saved takes them as they were made"
    choice_of_prompts = ["rollout.steps_per_episode", "rollout.redraws", "rollout.skip_settled"]
    yield Need(flags=choice_of_prompts, met=not rollout.saved, what=sampling)
    samples_for_evaluation = _has_valid(options) or _has_test(options)
    sampler = ["top_k", "top_p", "stop", "schema", "tools", "environment", "agent", "cache_gb", "reward_each_group"]
    yield Need(
        flags=[f"rollout.{name}" for name in sampler], met=not rollout.saved or samples_for_evaluation, what=sampling
    )
