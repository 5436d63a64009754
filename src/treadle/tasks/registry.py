"""Registers the tasks: each has an options class here, which names its command and its `Task`, and is in `TASKS`.

A class's docstring becomes the task's line in `treadle --help`, and each of its fields becomes a flag. This module may
import nothing heavy, so that `--help` is quick.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

from treadle.errors import require
from treadle.flags import option
from treadle.tasks.options import COMMON_FLAGS, SMALL_MODEL, GenerativeOptions, LanguageOptions, ReinforcementOptions


@dataclass(kw_only=True)
class Pretrain(LanguageOptions):
    """Pretrain on plain text, from scratch or from a trained model."""

    task = "pretrain"
    implementation = "treadle.tasks.sft:PretrainTask"
    example = "--model HuggingFaceTB/SmolLM2-135M --data.train texts/ --data.max_length 1024 --out runs/texts"
    main_flags = ("from_scratch", "data.max_length", *LanguageOptions.main_flags)


@dataclass(kw_only=True)
class SFT(GenerativeOptions):
    """Fine-tune on chats or on prompts with their replies, with or without documents among them."""

    task = "sft"
    implementation = "treadle.tasks.sft:SftTask"
    example = f"--model {SMALL_MODEL} --data.train chats.jsonl --lora.rank 16 --out runs/chats"


@dataclass
class DpoOptions:
    """These flags set the loss on preference pairs."""

    beta: float = 0.1
    """A higher beta keeps the model closer to the reference. SimPO scales its rewards by it, and ORPO its odds term."""
    reference: str | None = option(None, holds="path")
    """Use this frozen reference model in place of the starting model. `treadle eval` takes the run's own."""
    loss: Literal["sigmoid", "ipo", "simpo", "orpo"] = "sigmoid"
    """Use DPO's loss (sigmoid), or that of IPO, SimPO or ORPO. The last two need no reference model."""
    margin: float = 0.5
    """SimPO wants the chosen reply's reward to exceed the rejected reply's by this margin (gamma)."""
    sft_weight: float | None = None
    """Add the chosen reply's mean negative log-prob with this weight. The default is 1 for ORPO, and otherwise 0."""

    def __post_init__(self) -> None:
        require(self.beta > 0, "--dpo.beta must be positive.")
        require((self.sft_weight or 0) >= 0, "--dpo.sft_weight must be 0 or more.")
        if self.reference:
            require(self.needs_reference, f"--dpo.loss {self.loss} has no --dpo.reference. Leave that flag out.")

    @property
    def needs_reference(self) -> bool:
        return self.loss in ("sigmoid", "ipo")


@dataclass(kw_only=True)
class DPO(GenerativeOptions):
    """Tune on pairs of a chosen and a rejected reply, with DPO or one of its variants."""

    task = "dpo"
    implementation = "treadle.tasks.dpo:DpoTask"
    example = f"--model {SMALL_MODEL} --data.train pairs.jsonl --out runs/pairs"
    main_flags = (*LanguageOptions.main_flags, "dpo.loss", "dpo.beta")

    offload: bool = False
    """Move the reference model to host memory while the policy trains."""
    dpo: DpoOptions = field(default_factory=DpoOptions)


@dataclass
class KtoOptions:
    """These flags set the KTO loss."""

    beta: float = 0.1
    """A higher beta keeps the model closer to the reference model."""
    good_weight: float = 1.0
    """Multiply the loss of each good reply by this. Raise it if the data has fewer good rows than bad ones."""
    bad_weight: float = 1.0
    """Multiply the loss of each bad reply by this. Raise it if the data has fewer bad rows than good ones."""
    reference: str | None = option(None, holds="path")
    """Use this frozen reference model in place of the starting model. `treadle eval` takes the run's own."""

    def __post_init__(self) -> None:
        require(self.beta > 0, "--kto.beta must be positive.")
        require(self.good_weight >= 0, "--kto.good_weight must be 0 or more.")
        require(self.bad_weight >= 0, "--kto.bad_weight must be 0 or more.")


@dataclass(kw_only=True)
class KTO(GenerativeOptions):
    """Tune on single replies that are labelled good or bad, with KTO."""

    task = "kto"
    implementation = "treadle.tasks.kto:KtoTask"
    example = f"--model {SMALL_MODEL} --data.train labelled.jsonl --out runs/labelled"
    main_flags = (*LanguageOptions.main_flags, "kto.beta")

    offload: bool = False
    """Move the reference model to host memory while the policy trains."""
    kto: KtoOptions = field(default_factory=KtoOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.batch_size > 1, "KTO takes its reference point from other rows, so --batch_size must be 2 or more."
        )


@dataclass(kw_only=True)
class RewardModel(LanguageOptions):
    """Train a reward model on pairs of a chosen and a rejected reply."""

    task = "reward"
    implementation = "treadle.tasks.reward_model:RewardModelTask"
    example = f"--model {SMALL_MODEL} --data.train pairs.jsonl --out runs/judge"


@dataclass(kw_only=True)
class Classify(LanguageOptions):
    """Train a text classifier, for one label or several, on an encoder such as BERT or on a decoder."""

    task = "classify"
    implementation = "treadle.tasks.classify:ClassifyTask"
    example = "--model sentence-transformers/all-MiniLM-L6-v2 --data.train tickets.csv --epochs 5 --out runs/tickets"
    main_flags = (*LanguageOptions.main_flags, "data.text_field", "data.label_field")
    preferred_metric = "f1"  # A classifier's loss rises once it grows sure of itself, while its answers still improve.

    batch_size: int = 32
    """Train on this many labelled texts in each step, over all devices."""


@dataclass
class GrpoOptions:
    """These flags set the GRPO loss and its variants."""

    # A resume may change this weight, but may not turn it on or off. A checkpoint can hold batches that are still to be
    # trained on, and those have the reference model's log-probs only if the penalty was on.
    kl: float = option(0.0, identity=lambda kl: "on" if kl else "off")
    """Add a KL penalty with this weight, which keeps the policy close to the starting model."""
    clip: float = 0.2
    """Clip the importance ratio once it is this far from 1 (epsilon)."""
    clip_high: float | None = None
    """Clip ratios above 1 at this distance instead, as DAPO does. By default it equals --grpo.clip."""
    scale_advantages: bool = True
    """Divide the advantages by their group's standard deviation. Dr. GRPO turns this off."""
    average: Literal["tokens", "samples", "constant"] | None = None
    """Average the loss over tokens (default), samples (default for GSPO), or max_new_tokens a sample (Dr. GRPO)."""
    ratio: Literal["token", "sample"] = "token"
    """Use an importance ratio for each token, or for each sample the geometric mean of its ratios (GSPO)."""
    baseline: Literal["group", "leave_one_out", "batch"] = "group"
    """Compare each reward with the mean of its group, of the others in its group (RLOO), or of the whole step."""
    loss: Literal["clip", "cispo"] = "clip"
    """Use PPO's clipped objective, or CISPO, which clips the importance weight and keeps every token's gradient."""
    entropy: float = 0.0
    """Add an entropy bonus with this weight, which keeps the policy exploring."""
    length_penalty_tokens: int = 0
    """Lower a reply's reward by up to 1 over this many tokens before max_new_tokens (DAPO's soft length penalty)."""
    teacher: str | None = option(None, holds="path")
    """Add this model's log-prob, minus the policy's, to each token's advantage. It needs the policy's tokenizer."""
    teacher_weight: float = 1.0
    """Multiply the term that --grpo.teacher adds to each advantage by this."""
    advantages: Any = option(None, holds="sources")
    """Compute advantages with FILE.py:FUNCTION. It takes the step's groups of rollouts, and returns a list for each."""

    def __post_init__(self) -> None:
        require(self.kl >= 0, "--grpo.kl must be 0 or more.")
        require(self.clip > 0, "--grpo.clip must be positive.")
        require(self.clip_high is None or self.clip_high > 0, "--grpo.clip_high must be positive.")
        for name in ("entropy", "length_penalty_tokens", "teacher_weight"):
            require(getattr(self, name) >= 0, f"--grpo.{name} must be 0 or more.")
        if self.advantages:
            require(
                self.baseline == "group", "--grpo.advantages takes the place of a baseline. Leave out --grpo.baseline."
            )


@dataclass(kw_only=True)
class GRPO(ReinforcementOptions):
    """Train on rewards with GRPO, which compares the samples for each prompt with each other."""

    task = "grpo"
    implementation = "treadle.tasks.grpo:GrpoTask"

    grpo: GrpoOptions = field(default_factory=GrpoOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        compares_within_groups = self.grpo.baseline != "batch" and not self.grpo.advantages
        if compares_within_groups and not self.rollout.only:
            require(
                self.rollout.group_size > 1,
                "GRPO compares a prompt's samples with each other, so --rollout.group_size must be at least 2.",
            )
        require(
            self.grpo.length_penalty_tokens <= self.rollout.max_new_tokens,
            "--grpo.length_penalty_tokens must be at most --rollout.max_new_tokens.",
        )


@dataclass
class PpoOptions:
    """These flags set the PPO loss."""

    kl: float = 0.05
    """Lower each token's reward by this times its log-ratio to the starting model (the KL penalty)."""
    clip: float = 0.2
    """Clip the importance ratio once it is this far from 1 (epsilon)."""
    value_clip: float = 0.2
    """Clip the critic's value once it is this far from what it was when the episode began. 0 turns this off."""
    value_weight: float = 0.5
    """Multiply the critic's loss by this."""
    gamma: float = 1.0
    """Discount future rewards by this factor for each token."""
    lam: float = 0.95
    """Use this lambda in generalised advantage estimation (GAE)."""
    whiten: bool = True
    """Give each step's advantages a mean of 0 and a standard deviation of 1."""
    critic: str | None = option(None, holds="path")
    """Start the critic from this reward model. By default it starts as the policy with a new head."""
    critic_lr_scale: float = 1.0
    """Train the critic at this multiple of the policy's learning rate."""

    def __post_init__(self) -> None:
        for name in ("kl", "value_clip", "value_weight", "critic_lr_scale"):
            require(getattr(self, name) >= 0, f"--ppo.{name} must be 0 or more.")
        require(self.clip > 0, "--ppo.clip must be positive.")
        require(0 <= self.gamma <= 1, "--ppo.gamma must be from 0 to 1.")
        require(0 <= self.lam <= 1, "--ppo.lam must be from 0 to 1.")


@dataclass(kw_only=True)
class PPO(ReinforcementOptions):
    """Train on rewards with PPO, which learns a critic beside the policy."""

    task = "ppo"
    implementation = "treadle.tasks.ppo:PpoTask"

    ppo: PpoOptions = field(default_factory=PpoOptions)


@dataclass
class DistillOptions:
    """These flags name the teacher, and the divergence from it that the student minimises."""

    teacher: str | None = option(None, holds="path")
    """Learn from this model. It needs the student's tokenizer, and may have any architecture."""
    on_policy: bool = option(False, identity=str)
    """Train on replies that the student samples, and not on those in the data. The --rollout flags then apply."""
    divergence: Literal["forward", "reverse", "jsd"] | None = None
    """Minimise KL(teacher, student), its reverse, or Jensen-Shannon. The default is forward, or on policy reverse."""
    temperature: float = 1.0
    """Divide both models' logits by this."""

    def __post_init__(self) -> None:
        require(self.temperature > 0, "--distill.temperature must be positive.")


@dataclass(kw_only=True)
class Distill(ReinforcementOptions):
    """Distil a teacher model into the student, on the data or on the student's own samples."""

    task = "distill"
    example = f"--model {SMALL_MODEL} --distill.teacher big/ --data.train chats.jsonl"
    main_flags = ("distill.teacher", "distill.on_policy", "distill.divergence", *COMMON_FLAGS)

    distill: DistillOptions = field(default_factory=DistillOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.distill.teacher, "--distill.teacher is missing. Give a hub id or a folder.")
        require(self.reward is None, "Distillation has no --reward. To have both, pass --grpo.teacher to treadle grpo.")
        require(not self.rollout.redraws, "--rollout.redraws needs rewards, and distillation has none.")
        require(not self.rollout.skip_settled, "--rollout.skip_settled needs rewards, and distillation has none.")
        require(
            self.eval.samples == 1 or self.eval.reward is not None,
            "--eval.samples needs rewards for pass@k, and distillation has none. Pass --eval.reward.",
        )
        if not self.distill.on_policy:
            for group in (self.rollout, self.replay, self.sync):
                defaults = type(group)()
                require(group == defaults, "--rollout.*, --replay.* and --sync.* need --distill.on_policy.")

    @property
    def implementation(self) -> str:
        if self.distill.on_policy:
            return "treadle.tasks.distill:OnPolicyDistillTask"
        return "treadle.tasks.distill:DistillTask"

    @property
    def trains_on_rollouts(self) -> bool:
        return self.distill.on_policy


_OPTIONS_CLASSES: list[type[LanguageOptions]] = [Pretrain, SFT, DPO, KTO, RewardModel, Classify, GRPO, PPO, Distill]
TASKS = {options_class.task: options_class for options_class in _OPTIONS_CLASSES}
