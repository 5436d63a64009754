"""`treadle verify`: which checks run, on which runs, and in which order."""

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
from treadle.commands.verify.checks import Finding
from treadle.commands.verify.first_layers import fitted
from treadle.commands.verify.shorten import shortened
from treadle.commands.verify.table import Check, print_table
from treadle.commands.verify.trial import ObservedRun, Trial
from treadle.distributed.layout import Layout, given_ranks
from treadle.distributed.options import ParallelOptions
from treadle.engine.hardware import choose_device, choose_dtype, full_precision
from treadle.engine.options import Device, Precision
from treadle.errors import InputError, require
from treadle.model.objective import Objective
from treadle.report.run_log import console_log
from treadle.report.secrets import redact
from treadle.report.summary import SUMMARY
from treadle.rollout.user_code import UserFiles
from treadle.run.inputs import open_inputs, with_loaded_objective
from treadle.tasks.options import LanguageOptions, is_reinforcement

logger = logging.getLogger(__name__)

_KILLED = ("qwen3 sft lora", "llama grpo")  # of the tiny runs; each kill costs a new process


def verify(
    options: LanguageOptions | None = None,
    *,
    objective: Objective | None = None,
    device: Device = "auto",
    precision: Precision = "auto",
) -> list[Check]:
    """Check treadle's promises on a few steps of this run, print a table, and return its lines.

    With no `options`, check every task on tiny models, with this `device` and `precision`.
    """
    require(not given_ranks(), "treadle verify starts its own ranks, on one machine. Run it without torchrun.")
    require(options or objective is None, "An objective needs the options of the task that it is for.")
    require(not options or device == precision == "auto", "With a task, set the device and precision in its options.")
    hardware = choose_device(options.device if options else device)
    dtype = choose_dtype(options.precision if options else precision, hardware)
    with console_log(), full_precision(), tempfile.TemporaryDirectory(prefix="treadle-verify-") as scratch:
        folder = Path(scratch)
        found = list(_users_run(options, objective, folder) if options else _tiny_runs(folder, device, precision))
    print_table(found, f"{hardware} in {str(dtype).removeprefix('torch.')}")
    return found


def _users_run(options: LanguageOptions, objective: Objective | None, folder: Path) -> Iterator[Check]:
    logger.info("Checking a few steps of %s, in %s.", options.task, folder)
    remote = is_reinforcement(options) and options.rollout.remote
    options = shortened(with_loaded_objective(options, UserFiles()))
    open_inputs(options)  # says what was read, and refuses bad data
    trial, cut = fitted(Trial(options, objective), folder)
    if cut:
        logger.warning("Checking the %s.", cut)
        yield Check("whole model", "skip", f"the checks use the {cut}")
    yield from check_trial(trial, folder)
    if trial.layout == Layout():
        yield Check("layout", "skip", "the run has one device")
    if remote:
        yield Check("remote sampler", "skip", "the checks sample in the trainer; a run checks others by --sync.verify")


def _tiny_runs(folder: Path, device: Device, precision: Precision) -> Iterator[Check]:
    cases = tiny.cases(folder, device=device, precision=precision)
    trials = {label: Trial(shortened(options)) for label, options in cases.items()}
    for label, trial in trials.items():
        logger.info("Checking %s.", label)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            yield from check_trial(trial, Path(scratch), label, kill=label in _KILLED)

    sft = trials["llama sft"]
    for other in _other_precisions(sft) if precision == "auto" else ():
        logger.info("Checking %s.", other)
        trial = sft.changed(precision=other, compile=False)
        yield _gradient_check(f"llama sft: {other}", trial, folder / other, other)
    if sft.device.type == "cpu" or torch.cuda.device_count() > 1:
        logger.info("Checking two ranks.")
        sharded = sft.changed(parallel=ParallelOptions(dp=2))
        yield _gradient_check("llama sft: layout", sharded, folder / "layout", str(sharded.layout))
    else:
        yield Check("llama sft: layout", "skip", "this machine has one device")

    logger.info("Teaching a small task with GRPO.")
    try:
        run = tiny.teach(folder, device=device, precision=precision)
        yield _check("llama grpo: learning", run, partial(checks.learning, run))
    except Exception as error:
        yield Check("llama grpo: learning", **vars(_failure(error)))


def _other_precisions(trial: Trial) -> list[str]:
    """Those that the trial's device has, beside the one that it chose."""
    has_bfloat16 = trial.device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
    names = (name for name in get_args(Precision) if name != "auto" and (name != "bfloat16" or has_bfloat16))
    return [name for name in names if getattr(torch, name) != trial.dtype]


def check_trial(trial: Trial, folder: Path, label: str = "", *, kill: bool = True) -> Iterator[Check]:
    """Every check that applies to the trial. Refused input raises, and any other error fails its check."""
    options, prefix, spread = trial.options, f"{label}: " if label else "", trial.layout != Layout()
    first = prefix + ("layout" if spread else "gradient")
    try:
        run = trial.observe(folder / "chosen")
    except InputError:
        raise
    except Exception as error:
        yield Check(first, **vars(_failure(error)))
        return

    yield _check(first, run.folder, partial(checks.gradient, trial, run), str(trial.layout) if spread else "")
    if is_reinforcement(options) and not options.rollout.saved:
        yield _check(f"{prefix}sampler", run.folder, partial(checks.sampler, trial, run))
    yield _check(f"{prefix}export", run.folder, partial(checks.export, trial, run))
    if kill:
        yield _check(f"{prefix}resume", run.folder, partial(_resume, trial, run, folder))
    lengths = [len(sample.tokens) for sample in run.step.batch.batch.samples] or [2]
    del run  # its weights and gradients are as large as the model
    shutil.rmtree(folder / "chosen")

    alone = trial.changed(parallel=ParallelOptions(dp=1))
    if spread:
        yield _gradient_check(f"{prefix}gradient", alone, folder / "alone", "one device")
    # Small enough to cut a sample into chunks; or where the run's own size does that, large enough for the batch.
    cut_already = options.micro_batch_tokens is not None and options.micro_batch_tokens < max(lengths)
    tokens = sum(lengths) if cut_already else max(lengths) // 2
    resized = alone.changed(micro_batch_tokens=tokens)
    yield _gradient_check(f"{prefix}micro-batch size", resized, folder / "resized", f"{tokens} tokens")


def _resume(trial: Trial, run: ObservedRun, folder: Path) -> Finding:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        if trial.device.type != "cpu" and trial.options.deterministic is False:  # its resume would not be exact
            shutil.rmtree(run.folder / "checkpoints")
            trial = trial.changed(deterministic=True)
            run = trial.observe(Path(scratch, "alone"))
        return checks.resume(trial, run, Path(scratch, "killed"))


def _gradient_check(name: str, trial: Trial, folder: Path, setting: str) -> Check:
    """The gradient check on a run of its own, which stops after the observed step."""
    try:
        run = trial.changed(stop_after=trial.observed_step).observe(folder)
        return _check(name, run.folder, partial(checks.gradient, trial, run), setting)
    except Exception as error:
        return Check(name, **vars(_failure(error)))
    finally:
        shutil.rmtree(folder)


def _check(name: str, run: Path, measure: Callable[[], Finding], setting: str = "") -> Check:
    """Take the measure, and add the fast paths and fallbacks from the summary in the run's folder."""
    try:
        finding = measure()
    except Exception as error:  # the other checks still tell something
        finding = _failure(error)
    summary = json.loads((run / SUMMARY).read_text())
    remark = f"{finding.remark}, with {setting}" if setting else finding.remark
    fallbacks = [each["message"] for each in summary["fallbacks"]]
    return Check(name, finding.result, remark, finding.figure, finding.bound, summary["fast_paths"], fallbacks)


def _failure(error: Exception) -> Finding:
    logger.error("A check could not run to its end.", exc_info=error)
    return Finding("fail", redact(f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}"))
