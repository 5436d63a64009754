"""When a run does not fit into memory, finds the cheapest flags that make it fit."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from treadle.errors import InputError
from treadle.run.sizing.micro_batch import FEWEST_TOKENS
from treadle.run.sizing.planned_run import PlannedRun
from treadle.tasks.options import LanguageOptions

_MOST_RANKS = 1024
_LORA_RANK = 16

PlanRun = Callable[[LanguageOptions], PlannedRun]


@dataclass(frozen=True)
class _Variant:
    """A run's options after some flags have been added to its command."""

    options: LanguageOptions
    flags: tuple[str, ...] = ()

    def adding(self, flag: str, **changes: object) -> "_Variant":
        return _Variant(replace(self.options, **changes), (*self.flags, flag))  # type: ignore[arg-type]


def remedies_for(run: PlannedRun, plan_run: PlanRun) -> list[str]:
    """Return sets of flags that fit. `plan_run` plans the same run under other options.

    Flags that change only the speed are preferred. If those are not enough, the remedies are a smaller optimizer, LoRA,
    and the fewest GPUs for the run as it is.
    """
    given = _Variant(run.options)
    slower = _slowed_to_fit(given, plan_run)
    if slower is not None:
        found = [slower]
    else:
        searches = [_with_smaller_optimizer(run), _with_lora(run), _with_more_gpus(run)]
        results = [_first_that_fits(variants, plan_run) for variants in searches]
        found = [variant for variant in results if variant is not None]
    return [" ".join(variant.flags) for variant in found]


def _trains_a_whole_pretrained_model(run: PlannedRun) -> bool:
    return not (run.options.lora.rank or run.options.from_scratch or run.source.adapter_rank)


def _with_smaller_optimizer(run: PlannedRun) -> list[_Variant]:
    options = run.options
    if _trains_a_whole_pretrained_model(run) and options.optim.name == "adamw" and run.layout.tp == 1:
        return [_Variant(options).adding("--optim.name adamw8bit", optim=replace(options.optim, name="adamw8bit"))]
    return []


def _with_lora(run: PlannedRun) -> list[_Variant]:
    options = run.options
    lora = _Variant(options)
    variants = []
    if _trains_a_whole_pretrained_model(run):
        lora = lora.adding(f"--lora.rank {_LORA_RANK}", lora=replace(options.lora, rank=_LORA_RANK))
        variants.append(lora)
    if lora.options.lora.rank and not options.quantize and run.layout.tp == 1:
        variants.append(lora.adding("--quantize nf4", quantize="nf4"))
    return variants


def _with_more_gpus(run: PlannedRun) -> list[_Variant]:
    if run.hardware.device_type != "cuda":
        return []
    variants = []
    ranks = 2 * run.layout.dp
    while ranks <= _MOST_RANKS:
        parallel = replace(run.options.parallel, dp=ranks)
        variants.append(_Variant(run.options).adding(f"--parallel.dp {ranks}", parallel=parallel))
        ranks *= 2
    return variants


def _first_that_fits(variants: list[_Variant], plan_run: PlanRun) -> _Variant | None:
    for variant in variants:
        try:
            fitting = _slowed_to_fit(variant, plan_run)
        except InputError:  # the model cannot run this way, as when it cannot be sharded
            continue
        if fitting is not None:
            return fitting
    return None


def _slowed_to_fit(variant: _Variant, plan_run: PlanRun) -> _Variant | None:
    """Return the variant with as few flags as it needs to fit, of those that change only the speed."""
    while True:
        run = plan_run(replace(variant.options, micro_batch_tokens=None))
        if not run.state_fits:
            return None
        slower = _next_slower(variant, run)
        is_slow_anyway = run.micro_batch_tokens <= FEWEST_TOKENS * run.layout.cp
        if run.fits and (slower is None or not is_slow_anyway):
            break
        if slower is None:
            return None
        variant = slower
    if variant.options.micro_batch_tokens is None:
        return variant
    return variant.adding(f"--micro_batch_tokens {run.micro_batch_tokens}", micro_batch_tokens=run.micro_batch_tokens)


def _next_slower(variant: _Variant, run: PlannedRun) -> _Variant | None:
    options = variant.options
    if run.hardware.is_cpu and options.save.background:
        return variant.adding("--save.background false", save=replace(options.save, background=False))
    if not options.activation_checkpointing:
        return variant.adding("--activation_checkpointing", activation_checkpointing=True)
    return None
