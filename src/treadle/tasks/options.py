"""The options that tasks share. Each field is a flag and a YAML key. Nothing heavy is imported, so help is quick."""

from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeGuard

from treadle.choices import check_choices
from treadle.data.options import DataOptions
from treadle.distributed.options import ParallelOptions
from treadle.engine.options import Device, OptimOptions, Precision
from treadle.errors import require
from treadle.flags import option
from treadle.inference.options import SyncOptions
from treadle.loop.options import EvalOptions, GuardOptions, SaveOptions
from treadle.model.options import ExportOptions, LoraOptions, Quantization
from treadle.report.options import LogOptions, ProfileOptions, WandbOptions
from treadle.rollout.options import ReplayOptions, RolloutOptions

if TYPE_CHECKING:
    InMemory = Any  # a transformers model or tokenizer
else:
    InMemory = None  # which the command's parser must not offer

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # for examples


@dataclass(kw_only=True)
class RunOptions:
    """The options of every run, whatever it trains."""

    task: ClassVar[str]  # the command's name, which checkpoints store
    eval_replies: ClassVar[Literal["none", "on request", "all"]] = "none"  # which replies an evaluation generates

    out: str | Path | None = option(None, per_start=True)
    """The run's folder (default runs/TASK-TIMESTAMP). Naming the same folder again resumes the run."""
    steps: int | None = None
    """The run's length in optimizer steps."""
    epochs: int | None = None
    """The run's length in passes over the data (default 1)."""
    stop_after: int | None = option(None, per_start=True)
    """Save and exit at this step, with the learning-rate schedule unchanged, so that the run can be resumed."""
    batch_size: int = 8
    """Examples (text windows, chats, pairs or prompts) in one step, over all devices and micro-batches."""
    seed: int = option(0, identity=str)
    """The seed of everything random: new weights, data order, dropout and sampling."""
    device: Device = "auto"
    """Where to train; auto takes CUDA, then Apple's MPS, then the CPU."""
    precision: Precision = "auto"
    """Precision of the matmuls; auto takes bfloat16 where it is fast, and float16 on older GPUs, such as a T4."""
    compile: bool | None = None
    """Compile the model with torch.compile. By default on for a CUDA device, and off elsewhere."""
    deterministic: bool | None = None
    """Use only deterministic kernels, so that a resume repeats every bit. By default on for a GPU; a CPU needs none."""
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
        _at_least_one(self, "steps", "epochs", "stop_after", "batch_size")
        require(
            self.eval.samples == 1 or self.eval_replies == "all",
            "--eval.samples is for RL, where replies have rewards. To see replies in sft or dpo, pass --eval.replies.",
        )
        require(
            not self.eval.replies or self.eval_replies == "on request",
            "--eval.replies is for sft and dpo. An evaluation in RL always keeps its replies.",
        )
        require(
            not (self.eval.every_seconds and (self.eval.patience or self.export.best)),
            "With --eval.every_seconds the clock would decide which model is the best, and a resume could end with "
            "another. Pass --eval.every_steps or --eval.every_epochs for --eval.patience and --export.best.",
        )


@dataclass(kw_only=True)
class Fit(RunOptions):
    """The options of `treadle.fit`, which trains a module of your own."""

    task = "fit"

    micro_batch_size: int | None = None
    """Examples in one forward pass. By default the whole batch."""
    shuffle: bool = True
    """Take a map-style data set in another seeded order each epoch."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _at_least_one(self, "micro_batch_size")
        require(not self.eval.benchmarks, "--eval.benchmarks is for language models, which treadle.train trains.")


@dataclass(kw_only=True)
class LanguageOptions(RunOptions):
    """The options of every language-model task."""

    implementation: ClassVar[str]  # MODULE:CLASS of its `Task`, imported only when the task runs
    example: ClassVar[str]  # flags for a first run, which --help shows
    main_flags: ClassVar[tuple[str, ...]] = (  # those that --help lists without being asked for more
        *("model", "data.train", "data.valid", "out", "steps", "epochs", "batch_size", "optim.lr", "lora.rank"),
        "eval.patience",
    )

    model: str | Path | dict[str, Any] | InMemory | None = option(None, holds="path")
    """A hub id; the folder of a model, an adapter, a run or a checkpoint; or with from_scratch, a config."""
    revision: str | None = None
    """The model's branch, tag or commit on the hub."""
    from_scratch: bool = False
    """Start from random weights."""
    tokenizer: str | Path | InMemory | None = option(None, holds="path", names=("bytes",))
    """Another tokenizer than the model's: a hub id, a folder, or `bytes`."""
    micro_batch_tokens: int | None = None
    """Tokens in one forward pass. It changes memory and speed only; by default it is chosen for the device."""
    activation_checkpointing: bool = False
    """Save memory by computing each layer again in the backward pass."""
    quantize: Quantization | None = option(None, identity=str)
    """Hold frozen weights in 4 or 8 bits: the base model under LoRA (QLoRA), references, teachers and reward models."""
    aux_loss_weight: float | None = None
    """Weight of the MoE load-balancing loss. By default the model's own in pretraining, and otherwise 0."""
    objective: Any = option(None, holds="sources")
    """A loss of your own in place of the task's, as FILE.py:CLASS."""
    data: DataOptions = field(default_factory=DataOptions)
    lora: LoraOptions = field(default_factory=LoraOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.model, "--model is missing. Give a hub id or a folder.")
        require(not (self.from_scratch and self.lora.rank), "LoRA needs trained weights, so not --from_scratch true.")
        require((self.aux_loss_weight or 0) >= 0, "--aux_loss_weight must be 0 or more.")
        require(self.export.merged or self.lora.rank, "--export.merged false would leave no result. It is for LoRA.")
        require(
            self.optim.name != "adamw8bit" or self.parallel.tp == 1,
            "--optim.name adamw8bit scales a weight's moments row by row, and --parallel.tp would cut the rows.",
        )
        require(
            not self.quantize or self.parallel.tp == 1,
            "--parallel.tp cannot split quantised weights. Shard them with --parallel.dp, or leave out --quantize.",
        )
        _at_least_one(self, "micro_batch_tokens")
        if self.model_in_memory:
            require(not self.revision, "--revision is for a model on the hub, and this one is in memory.")
            require(not self.from_scratch, "from_scratch takes a config, such as model.config.to_dict(), not a model.")

    @property
    def samples(self) -> bool:
        """Whether it trains on replies that the model samples."""
        return False

    @property
    def model_in_memory(self) -> bool:
        return not isinstance(self.model, str | PathLike | dict)


@dataclass(kw_only=True)
class ReinforcementOptions(LanguageOptions):
    """The options of every reinforcement-learning task."""

    eval_replies = "all"
    example = f"--model {SMALL_MODEL} --data.train gsm8k.jsonl --data.chat_prompts --reward number"
    main_flags: ClassVar[tuple[str, ...]] = (
        *("model", "data.train", "data.valid", "data.chat_prompts", "reward", "out", "steps", "batch_size"),
        *("rollout.group_size", "rollout.max_new_tokens", "optim.lr", "lora.rank"),
    )

    reward: Any = option(None, holds="sources", names=("exact", "number", "math"), prose=True)
    """The reward: a built-in's name, a reward model or FILE.py:FUNCTION; or a list of {name: ..., weight: ...}."""
    offload: bool = False
    """Move models and optimizer state to host memory during the phases that do not use them."""
    rollout: RolloutOptions = field(default_factory=RolloutOptions)
    replay: ReplayOptions = field(default_factory=ReplayOptions)
    sync: SyncOptions = field(default_factory=SyncOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.sync.every <= self.rollout.max_staleness + 1,
            f"--sync.every {self.sync.every} needs a --rollout.max_staleness of at least {self.sync.every - 1}.",
        )
        require(
            not (self.quantize and self.lora.rank and self.rollout.url),
            "A server would put the adapter on other base weights than --quantize makes. Use --rollout.workers.",
        )

    @property
    def samples(self) -> bool:
        return True


def is_reinforcement(options: LanguageOptions) -> TypeGuard[ReinforcementOptions]:
    return options.samples


def replays_routing(options: LanguageOptions) -> bool:
    return is_reinforcement(options) and options.rollout.reuse_routing


def _at_least_one(options: RunOptions, *names: str) -> None:
    for name in names:
        value = getattr(options, name)
        require(value is None or value >= 1, f"--{name} must be at least 1, not {value}.")
