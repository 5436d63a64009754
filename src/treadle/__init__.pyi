from .commands.export.command import export as export
from .commands.generate import Generator as Generator, generate as generate
from .commands.inspection.command import inspect as inspect
from .commands.plan import plan as plan
from .commands.predict.command import predict as predict
from .commands.report import write_report as write_report
from .commands.serve.command import serve as serve
from .commands.sweep.command import sweep as sweep
from .commands.verify.command import verify as verify
from .data.options import DataOptions as DataOptions
from .distributed.options import ParallelOptions as ParallelOptions
from .engine.engine import Engine as Engine
from .engine.options import OptimOptions as OptimOptions
from .engine.output import Output as Output
from .engine.schedule import Schedule as Schedule
from .errors import InputError as InputError, TreadleError as TreadleError
from .inference.options import SyncOptions as SyncOptions
from .loop.callback import Callback as Callback, Event as Event, StepResult as StepResult
from .loop.options import EvalOptions as EvalOptions, GuardOptions as GuardOptions, SaveOptions as SaveOptions
from .loop.state import State as State
from .loop.trainer import Trainer as Trainer
from .model.objective import Objective as Objective, Scores as Scores, TokenBatch as TokenBatch
from .model.options import ExportOptions as ExportOptions, LoraOptions as LoraOptions
from .report.options import LogOptions as LogOptions, ProfileOptions as ProfileOptions, WandbOptions as WandbOptions
from .rollout.options import (
    JudgeOptions as JudgeOptions,
    ReplayOptions as ReplayOptions,
    RolloutOptions as RolloutOptions,
)
from .rollout.rollout import Rollout as Rollout
from .rollout.sandbox.options import SandboxOptions as SandboxOptions
from .run.language import evaluate as evaluate, train as train
from .run.lifecycle import Result as Result
from .run.modules.fit import fit as fit
from .run.modules.weights import load_weights as load_weights
from .tasks.options import Fit as Fit
from .tasks.registry import (
    DPO as DPO,
    GRPO as GRPO,
    KTO as KTO,
    PPO as PPO,
    SFT as SFT,
    Classify as Classify,
    Distill as Distill,
    DistillOptions as DistillOptions,
    DpoOptions as DpoOptions,
    GrpoOptions as GrpoOptions,
    KtoOptions as KtoOptions,
    PpoOptions as PpoOptions,
    Pretrain as Pretrain,
    RewardModel as RewardModel,
)
