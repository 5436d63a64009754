"""Runs `treadle verify`: decides which checks are made, on which runs, and in which order."""

import json
import logging
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import get_args

import torch

from treadle.commands.verify import checks, tiny
from treadle.commands.verify.checks import Outcome
from treadle.commands.verify.first_layers import cut_to_fit
from treadle.commands.verify.shorten import shortened, with_short_windows
from treadle.commands.verify.table import Check, print_table
from treadle.commands.verify.trial import ObservedRun, Trial
from treadle.distributed.layout import given_ranks
from treadle.distributed.options import ParallelOptions
from treadle.engine.hardware import choose_device, choose_dtype, full_precision, has_bfloat16
from treadle.engine.options import Device, Precision
from treadle.errors import InputError, require
from treadle.model.objective import Objective
from treadle.report.run_log import console_log
from treadle.report.secrets import redact
from treadle.report.summary import SUMMARY
from treadle.rollout.user_code import UserFiles
from treadle.run.flag_effects import require_effects
from treadle.run.inputs import open_inputs, with_loaded_objective
from treadle.tasks.options import LanguageOptions, is_reinforcement

logger = logging.getLogger(__name__)

_KILLED_TINY_RUNS = ("qwen3 sft lora", "llama grpo")  # only these get the resume check, which costs a new process


def verify(
    options: LanguageOptions | None = None,
    *,
    objective: Objective | None = None,
    device: Device = "auto",
    precision: Precision = "auto",
) -> list[Check]:
    """Check the gradients, the resume, the sampler and the export on a few steps of this run.

    This prints a table of the checks, and returns its lines. With no `options`, it checks every task on tiny models,
    with this `device` and `precision`.
    """
    require(not given_ranks(), "treadle verify starts its own ranks, on one machine. Run it without torchrun.")
    if options is None:
        require(objective is None, "An objective needs the options of the task that it is for. Pass those too.")
    else:
        require(device == precision == "auto", "With a task, set the device and precision in its options.")
        device = options.device
        precision = options.precision
    chosen_device = choose_device(device)
    dtype_name = str(choose_dtype(precision, chosen_device)).removeprefix("torch.")
    with console_log(), full_precision(), tempfile.TemporaryDirectory(prefix="treadle-verify-") as scratch:
        if options is None:
            results = list(_check_tiny_runs(Path(scratch), device, precision))
        else:
            results = list(_check_users_run(options, objective, Path(scratch)))
    print_table(results, hardware=f"{chosen_device} in {dtype_name}")
    return results


def check_trial(trial: Trial, folder: Path, label: str = "", *, kill: bool = True) -> Iterator[Check]:
    """Yield every check that applies to the trial, with `label` before its name. `kill` adds the resume check.

    Refused input raises `InputError`. Any other error only fails its check.
    """
    prefix = f"{label}: " if label else ""
    if trial.is_one_process:
        first_name = f"{prefix}gradient"
        first_setting = ""
    else:
        first_name = f"{prefix}layout"
        first_setting = str(trial.layout)
    try:
        run = trial.observe(folder / "chosen")
    except InputError:
        raise
    except Exception as error:
        yield _crashed(first_name, error)
        return

    yield _measure(first_name, run.folder, partial(checks.gradient, trial, run), setting=first_setting)
    if is_reinforcement(trial.options) and not trial.options.rollout.saved:
        yield _measure(f"{prefix}sampler", run.folder, partial(checks.sampler, trial, run))
    yield _measure(f"{prefix}export", run.folder, partial(checks.export, trial, run))
    if kill:
        yield _measure(f"{prefix}resume", run.folder, partial(_resume_outcome, trial, run, folder))
    other_size = _other_micro_batch_size(trial, run)
    del run  # its weights and gradients are as large as the model
    shutil.rmtree(folder / "chosen")

    on_one_device = trial.changed(parallel=ParallelOptions(dp=1))
    if not trial.is_one_process:
        yield _check_gradient(f"{prefix}gradient", on_one_device, folder / "alone", setting="one device")
    resized = on_one_device.changed(micro_batch_tokens=other_size)
    yield _check_gradient(f"{prefix}micro-batch size", resized, folder / "resized", setting=f"{other_size} tokens")


def _check_users_run(options: LanguageOptions, objective: Objective | None, folder: Path) -> Iterator[Check]:
    """Yield the checks of a shortened form of the run, and a skipped check for each thing that they cannot cover."""
    require_effects(options)
    logger.info("Checking a few steps of %s, in %s.", options.task, folder)
    samples_remotely = is_reinforcement(options) and options.rollout.remote
    options = shortened(with_loaded_objective(options, UserFiles()))
    inputs = open_inputs(options)  # this says what was read, and refuses bad data
    trial = Trial(with_short_windows(options, inputs.corpus), objective)
    cut = cut_to_fit(trial, folder)
    if cut is not None:
        trial = cut.trial
        extent = f"the first {cut.kept_layers} of {cut.all_layers} layers only, as the whole model is too large here"
        logger.warning("Checking %s.", extent)
        yield Check("whole model", "skip", remark=f"the checks use {extent}")
    yield from check_trial(trial, folder)
    if trial.is_one_process:
        yield Check("layout", "skip", remark="the run has one device")
    if samples_remotely:
        remark = "the checks sample in the trainer, and a real run checks a remote sampler by --sync.verify"
        yield Check("remote sampler", "skip", remark=remark)


def _check_tiny_runs(folder: Path, device: Device, precision: Precision) -> Iterator[Check]:
    """Yield the checks of every task on tiny models, then of other precisions and two ranks, and last of learning."""
    setup = tiny.TinySetup(folder, device=device, precision=precision)
    trials = {label: Trial(shortened(options)) for label, options in tiny.cases(setup).items()}
    for label, trial in trials.items():
        logger.info("Checking %s.", label)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            yield from check_trial(trial, Path(scratch), label=label, kill=label in _KILLED_TINY_RUNS)

    sft = trials["llama sft"]
    if precision == "auto":
        for name in _other_precisions(sft):
            logger.info("Checking %s.", name)
            trial = sft.changed(precision=name, compile=False)
            yield _check_gradient(f"llama sft: {name}", trial, folder / name, setting=name)
    if sft.device.type == "cpu" or torch.cuda.device_count() > 1:
        logger.info("Checking two ranks.")
        sharded = sft.changed(parallel=ParallelOptions(dp=2))
        yield _check_gradient("llama sft: layout", sharded, folder / "layout", setting=str(sharded.layout))
    else:
        yield Check("llama sft: layout", "skip", remark="this machine has one device")

    logger.info("Teaching a small task with GRPO.")
    try:
        run = tiny.teach(setup)
        yield _measure("llama grpo: learning", run, partial(checks.learning, run))
    except Exception as error:
        yield _crashed("llama grpo: learning", error)


def _other_precisions(trial: Trial) -> list[str]:
    """Return the precisions that the trial's device supports, without the one that the trial uses."""
    names = [name for name in get_args(Precision) if name != "auto"]
    if trial.device.type == "cuda" and not has_bfloat16(trial.device):
        names.remove("bfloat16")
    return [name for name in names if getattr(torch, name) != trial.dtype]


def _other_micro_batch_size(trial: Trial, run: ObservedRun) -> int:
    """Return a size in tokens that cuts a sample into chunks, or that holds the whole batch if the run's own cuts."""
    lengths = [len(sample.tokens) for sample in run.step.batch.samples]
    if not lengths:
        lengths = [2]  # in RL a step may be left with no sample, and the size must still be at least 1
    own_size = trial.options.micro_batch_tokens
    if own_size is not None and own_size < max(lengths):
        return sum(lengths)
    return max(lengths) // 2


def _resume_outcome(trial: Trial, run: ObservedRun, folder: Path) -> Outcome:
    """Make the resume check. A GPU run under `--deterministic false` cannot pass it, so it is repeated without that."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        if trial.device.type != "cpu" and trial.options.deterministic is False:
            shutil.rmtree(run.folder / "checkpoints")
            trial = trial.changed(deterministic=True)
            run = trial.observe(Path(scratch, "alone"))
        return checks.resume(trial, run, Path(scratch, "killed"))


def _check_gradient(name: str, trial: Trial, folder: Path, *, setting: str) -> Check:
    """Make the gradient check on a run of its own, which stops after the observed step."""
    try:
        run = trial.changed(stop_after=trial.observed_step).observe(folder)
        return _measure(name, run.folder, partial(checks.gradient, trial, run), setting=setting)
    except Exception as error:
        return _crashed(name, error)
    finally:
        shutil.rmtree(folder)


def _measure(name: str, run_folder: Path, check: Callable[[], Outcome], *, setting: str = "") -> Check:
    """Make a check, and return its line of the table, with the fast paths and fallbacks of the run that it was made on.

    `setting` says what is special about that run, such as "float16".
    """
    try:
        outcome = check()
    except Exception as error:  # the other checks can still tell something
        outcome = Outcome("fail", remark=_log_crash(error))
    remark = outcome.remark
    if setting:
        remark += f", with {setting}"
    summary = json.loads((run_folder / SUMMARY).read_text())
    return Check(
        name,
        outcome.result,
        remark=remark,
        figure=outcome.figure,
        bound=outcome.bound,
        fast_paths=summary["fast_paths"],
        fallbacks=[fallback["message"] for fallback in summary["fallbacks"]],
    )


def _crashed(name: str, error: Exception) -> Check:
    return Check(name, "fail", remark=_log_crash(error))


def _log_crash(error: Exception) -> str:
    """Log the error with its traceback, and return the end of its message on one line, for the table."""
    logger.error("A check could not run to its end.", exc_info=error)
    message = " ".join(str(error).split())
    return redact(f"{type(error).__name__}: {message[-300:]}")
