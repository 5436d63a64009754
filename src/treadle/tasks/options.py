"""Defines the options that tasks share. Each field is a flag and a YAML key, and its docstring is its help line.

This module imports nothing heavy, so that `--help` is quick.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeGuard

from treadle.choices import Strings, as_list, check_choices
from treadle.data.options import DataOptions
from treadle.distributed.options import ParallelOptions
from treadle.engine.options import Device, OptimOptions, Precision
from treadle.errors import require
from treadle.flags import option
from treadle.inference.options import SyncOptions
from treadle.loop.options import REWARD_NAMES, EvalOptions, GuardOptions, SaveOptions
from treadle.model.options import ExportOptions, LoraOptions, Quantization
from treadle.report.options import LogOptions, ProfileOptions, WandbOptions
from treadle.rollout.options import JudgeOptions, ReplayOptions, RolloutOptions, openenv_url
from treadle.rollout.rewards.items import reward_items
from treadle.rollout.sandbox.options import SandboxOptions

# From Python, the model and the tokenizer may be `transformers` objects. The command's parser reads the annotations at
# run time, and must not offer that.
if TYPE_CHECKING:
    InMemory = Any
else:
    InMemory = None

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # The examples in --help use this model.
_DEFAULT_SEEDS = "seeds:1000"
COMMON_FLAGS = ("model", "data.train", "data.valid", "out", "steps", "epochs", "batch_size", "optim.lr", "lora.rank")


@dataclass(kw_only=True)
class RunOptions:
    """Holds the options that every run has, whatever it trains."""

    task: ClassVar[str]  # This is the name of the task's command. Checkpoints store it too.

    out: str | Path | None = option(None, per_start=True)
    """Keep the run here (default runs/TASK-TIMESTAMP). Naming the same folder again resumes the run."""
    steps: int | None = None
    """Train for this many optimizer steps."""
    epochs: int | None = None
    """Train for this many passes over the data. The default is 1."""
    stop_after: int | None = option(None, per_start=True)
    """Save and exit at this step, with the learning-rate schedule unchanged, so that the run can be resumed."""
    batch_size: int = 8
    """Train on this many examples (text windows, chats, pairs or prompts) in each step, over all devices."""
    seed: int = option(0, identity=str)
    """This seed decides everything random: new weights, the order of the data, dropout and sampling."""
    device: Device = "auto"
    """Train on this device. With auto, treadle takes CUDA, then Apple's MPS, then the CPU."""
    precision: Precision = "auto"
    """Do matmuls in this precision. Auto takes bfloat16 where it is fast, float16 on older GPUs, else float32."""
    compile: bool | None = None
    """Compile the model with torch.compile. By default this is on for a CUDA device, and off elsewhere."""
    deterministic: bool | None = None
    """Use only deterministic kernels, so that a resume repeats every bit. This is the default on a GPU."""
    optim: OptimOptions = field(default_factory=OptimOptions)
    parallel: ParallelOptions = field(default_factory=ParallelOptions)
    save: SaveOptions = field(default_factory=SaveOptions)
    eval: EvalOptions = field(default_factory=EvalOptions)
    export: ExportOptions = field(default_factory=ExportOptions)
    guard: GuardOptions = field(default_factory=GuardOptions)
    log: LogOptions = field(default_factory=LogOptions)
    wandb: WandbOptions = field(default_factory=WandbOptions)
    profile: ProfileOptions = field(default_factory=ProfileOptions)

    def __post_init__(self) -> None:
        check_choices(self)
        require(self.steps is None or self.epochs is None, "Pass --steps or --epochs, not both.")
        _require_at_least_one(self, "steps", "epochs", "stop_after", "batch_size")
        self._check_evaluation()

    def _check_evaluation(self) -> None:
        can_generate = isinstance(self, GenerativeOptions)
        require(
            self.eval.reward is None or can_generate,
            f"--eval.reward scores the replies that a model writes to held-out prompts, and {self.task} cannot write "
            "any. It is for sft, dpo, kto, distill and RL. To train on documents and validate on prompts, use sft.",
        )
        require(
            self.eval.samples == 1 or self.trains_on_rollouts or self.eval.reward is not None,
            "--eval.samples is for RL and for --eval.reward, where replies have rewards. To only see replies in sft "
            "or dpo, pass --eval.replies.",
        )
        if self.eval.replies:
            require(
                can_generate and not self.trains_on_rollouts,
                "--eval.replies is for sft and dpo. An evaluation in RL always keeps its replies.",
            )
        if self.eval.patience or self.export.best:
            require(
                not self.eval.every_seconds,
                "With --eval.every_seconds the clock would decide which model is the best, and a resume could end with "
                "another. Pass --eval.every_steps or --eval.every_epochs for --eval.patience and --export.best.",
            )

    @property
    def preferred_metric(self) -> str | None:
        """The metric by which the best checkpoint is chosen by default, where that is not the task's loss."""
        return None if self.eval.reward is None else "reward"

    @property
    def trains_on_rollouts(self) -> bool:
        """Whether the task trains on replies that the model samples, and not on replies in the data."""
        return False


@dataclass(kw_only=True)
class Fit(RunOptions):
    """Holds the options of `treadle.fit`, which trains a module of your own."""

    task = "fit"

    micro_batch_size: int | None = None
    """Put this many examples in each forward pass. By default one pass takes the whole batch."""
    shuffle: bool = True
    """Read a map-style data set in a new order in each epoch. The seed decides the order."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_at_least_one(self, "micro_batch_size")
        require(not self.eval.benchmarks, "--eval.benchmarks is for language models, which treadle.train trains.")


@dataclass(kw_only=True)
class LanguageOptions(RunOptions):
    """Holds the options that every language-model task has."""

    example: ClassVar[str]  # --help shows these flags as a first run to try.
    # --help lists these flags on its first screen.
    main_flags: ClassVar[tuple[str, ...]] = (*COMMON_FLAGS, "eval.patience")

    model: str | Path | dict[str, Any] | InMemory | None = option(None, holds="path")
    """Start from a hub id; from a model's, adapter's, run's or checkpoint's folder; or from scratch, from a config."""
    revision: str | None = None
    """Load this branch, tag or commit of the model from the hub."""
    from_scratch: bool = False
    """Start from random weights."""
    tokenizer: str | Path | InMemory | None = option(None, holds="path", names=("bytes",))
    """Use this tokenizer in place of the model's own. It is a hub id, a folder, or `bytes`."""
    new_tokens: Strings = option([], prose=True)
    """Add these tokens to the tokenizer, as in [<think>, </think>]. Their embeddings train, also under LoRA."""
    micro_batch_tokens: int | None = None
    """Put this many tokens in each forward pass. It changes only memory and speed. The default suits the device."""
    activation_checkpointing: bool = False
    """Save memory by computing each layer again in the backward pass (gradient checkpointing)."""
    quantize: Quantization | None = option(None, identity=str)
    """Hold frozen weights in 4 or 8 bits: the base model under LoRA (QLoRA), references, teachers and reward models."""
    aux_loss_weight: float | None = None
    """Multiply the MoE load-balancing loss by this. The default is the model's own in pretraining, and otherwise 0."""
    objective: Any = option(None, holds="sources")
    """Train with a loss of your own in place of the task's. Name it as FILE.py:CLASS."""
    data: DataOptions = field(default_factory=DataOptions)
    lora: LoraOptions = field(default_factory=LoraOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.model, "--model is missing. Give a hub id or a folder.")
        self.new_tokens = as_list(self.new_tokens)
        require(all(self.new_tokens), "--new_tokens has an empty token. Remove it.")
        if self.from_scratch:
            require(not self.lora.rank, "LoRA needs trained weights. Leave out either --lora.rank or --from_scratch.")
        require((self.aux_loss_weight or 0) >= 0, "--aux_loss_weight must be 0 or more.")
        require(self.export.merged or self.lora.rank, "--export.merged false would leave no result. It is for LoRA.")
        if self.parallel.tp != 1:
            require(
                self.optim.name != "adamw8bit",
                "--optim.name adamw8bit scales a weight's moments row by row, and --parallel.tp would cut the rows.",
            )
            require(
                not self.quantize,
                "--parallel.tp cannot split quantised weights. Shard them with --parallel.dp, or leave out --quantize.",
            )
            require(
                self.lora.variant != "dora",
                "--lora.variant dora measures a weight's whole rows, and --parallel.tp would cut them. "
                "Shard the model with --parallel.dp.",
            )
        _require_at_least_one(self, "micro_batch_tokens")
        if self.model_in_memory:
            require(not self.revision, "--revision is for a model on the hub, and this one is in memory.")
            require(not self.from_scratch, "from_scratch takes a config, such as model.config.to_dict(), not a model.")

    @property
    def implementation(self) -> str:
        """The task's subclass of `Task`, as MODULE:CLASS. That module is imported only when the task runs."""
        raise NotImplementedError

    @property
    def model_in_memory(self) -> bool:
        """Whether `model` is a `transformers` model that was passed from Python, and not a name or a config."""
        return not isinstance(self.model, str | PathLike | dict)


@dataclass(kw_only=True)
class GenerativeOptions(LanguageOptions):
    """Holds the options of the tasks whose data has prompts, to which the model can write replies for a reward."""

    judge: JudgeOptions = field(default_factory=JudgeOptions)
    sandbox: SandboxOptions = field(default_factory=SandboxOptions)

    @property
    def all_rewards(self) -> list[Any]:
        """The items of `--eval.reward` and, in RL, of `--reward`."""
        return reward_items(self.eval.reward)


@dataclass(kw_only=True)
class ReinforcementOptions(GenerativeOptions):
    """Holds the options that every reinforcement-learning task has."""

    example = f"--model {SMALL_MODEL} --data.train gsm8k.jsonl --reward number"
    main_flags: ClassVar[tuple[str, ...]] = (
        "model",
        "data.train",
        "data.valid",
        "reward",
        "out",
        "steps",
        "batch_size",
        "rollout.group_size",
        "rollout.max_new_tokens",
        "optim.lr",
        "lora.rank",
    )

    reward: Any = option(None, holds="sources", names=REWARD_NAMES, prose=True)
    """Score replies with a built-in, a reward model, judge:MODEL, FILE.py:FUNCTION, or a list of {name:, weight:}."""
    offload: bool = False
    """Move models and optimizer state to host memory during the phases that do not use them."""
    rollout: RolloutOptions = field(default_factory=RolloutOptions)
    replay: ReplayOptions = field(default_factory=ReplayOptions)
    sync: SyncOptions = field(default_factory=SyncOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        seeds = _default_seeds(self.rollout.environment)
        if seeds and self.data.train is None and not self.rollout.saved:
            self.data = replace(self.data, train=seeds)
        require(
            self.sync.every <= self.rollout.max_staleness + 1,
            f"--sync.every {self.sync.every} needs a --rollout.max_staleness of at least {self.sync.every - 1}.",
        )
        require(
            not (self.new_tokens and self.rollout.url),
            "A server keeps the vocabulary that it started with, so it cannot take --new_tokens. Add them in "
            "`treadle sft`, and start the server and this run from its model/.",
        )
        if self.quantize and self.lora.rank:
            require(
                not self.rollout.url,
                "A server would put the adapter on other base weights than --quantize makes. Use --rollout.workers.",
            )

    @property
    def trains_on_rollouts(self) -> bool:
        return True

    @property
    def all_rewards(self) -> list[Any]:
        return reward_items(self.reward) + super().all_rewards


def has_training_data(options: LanguageOptions) -> bool:
    """Return whether the run has `--data.train`, or a verifiers environment whose tasks take its place."""
    if is_reinforcement(options) and options.rollout.verifiers_name:
        return True
    return options.data.train is not None


def _default_seeds(environment: object) -> str | list[str] | None:
    """Return the data for environments that make their own problems, which is so if all of them are OpenEnv servers."""
    if openenv_url(environment):
        return _DEFAULT_SEEDS
    if isinstance(environment, Mapping):
        urls = [openenv_url(source) for source in environment.values()]
        if all(urls):
            return [f"{_DEFAULT_SEEDS}@{name}" for name in environment]
    return None


def is_reinforcement(options: LanguageOptions) -> TypeGuard[ReinforcementOptions]:
    """Return whether the task trains on rollouts. Distillation does so only with `--distill.on_policy`."""
    return options.trains_on_rollouts


def replays_routing(options: LanguageOptions) -> bool:
    """Return whether training sends each token to the same MoE experts that the sampler chose for it."""
    return is_reinforcement(options) and options.rollout.reuse_routing


def _require_at_least_one(options: RunOptions, *names: str) -> None:
    for name in names:
        value = getattr(options, name)
        require(value is None or value >= 1, f"--{name} must be at least 1, not {value}.")
