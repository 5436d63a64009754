"""The checks. Each measures one figure on a trial run, and holds it to a bound."""

import statistics
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from treadle.commands.verify import same_run
from treadle.commands.verify.observer import Observation
from treadle.commands.verify.plain_loop import norm, relative_error, worst_tensor
from treadle.commands.verify.stock import exported_loop, stock_loop
from treadle.commands.verify.trial import ObservedRun, Trial
from treadle.model.backbone import POLICY
from treadle.model.forward.teacher import TEACHER
from treadle.model.loading.lora import has_lora, merge_lora
from treadle.model.loading.source import find_model
from treadle.report import jsonl
from treadle.report.metrics_file import EVENTS
from treadle.rollout.rows import from_row

FLOAT32_BOUND = 1e-4
_ROUNDING_FACTOR = 4  # treadle's rounding errors and the stock model's are two draws of about the same size
_USELESS_BOUND = 1.0  # no gradient at all would meet it
_MOST_WRONG = 0.2  # a model that ignores the prompt gets half wrong


@dataclass(frozen=True)
class Finding:
    """What a check found: a figure with its bound, or else only why it has none."""

    result: Literal["pass", "fail", "skip"]
    remark: str  # what the figure is, or why there is none
    figure: float | None = None
    bound: float | None = None

    @classmethod
    def of(cls, figure: float, bound: float, remark: str) -> "Finding":
        return cls("pass" if figure <= bound else "fail", remark, figure, bound)


def gradient(trial: Trial, run: ObservedRun) -> Finding:
    """The observed step's gradient, and the norm that it is clipped by, against the plain loop's."""
    step, findings = run.step, []
    if not step.gradients:
        return Finding("fail", "the update was skipped, since the loss or the gradient is not finite")
    if not step.batch.batch.examples:
        return Finding("skip", "each group's replies have equal rewards, so there is no gradient")
    for name, ours in step.gradients.items():
        expected = _plain_gradients(trial, step, name, torch.float32)
        if not (size := norm(expected)):
            return Finding("fail" if norm(ours) else "skip", f"the plain loop's gradient of the {name} is zero")
        error = max(relative_error(ours, expected), abs(step.norms[name] / size - 1))
        tensor_error, tensor = worst_tensor(ours, expected)
        bound = tensor_bound = FLOAT32_BOUND
        if trial.dtype != torch.float32:
            rounded = _plain_gradients(trial, step, name, trial.dtype)
            bound = _bound(relative_error(rounded, expected))
            tensor_bound = _bound(worst_tensor(rounded, expected)[0])
        if error <= bound and tensor_error > tensor_bound:  # a small wrong tensor hides in the whole
            findings.append(Finding.of(tensor_error, tensor_bound, f"relative error of the {name}'s {tensor}"))
        else:
            findings.append(Finding.of(error, bound, f"relative error of the {name}'s gradient"))
    worst = max(findings, key=lambda each: (each.result == "fail", (each.figure or 0) / (each.bound or 1)))
    if worst.result == "pass" and (worst.bound or 0) >= _USELESS_BOUND:
        return replace(worst, result="skip", remark="rounding would hide any fault; try --precision float32")
    return worst


def _plain_gradients(trial: Trial, step: Observation, name: str, dtype: torch.dtype) -> dict[str, Tensor]:
    batch, objective = step.batch.batch, step.batch.objectives[name]
    assert objective is not None
    if "reference" in batch.columns:  # the run read them on its fast path
        reference = stock_loop(trial, "reference", {}, dtype).all_values(batch.samples)
        batch = replace(batch, columns={**batch.columns, "reference": reference})
    loop = replace(
        stock_loop(trial, name, step.weights[name], dtype), from_logits=getattr(objective, "from_logits", None)
    )
    if TEACHER in batch.columns:
        loop = replace(loop, teacher=stock_loop(trial, TEACHER, {}, dtype))
    gradients = loop.gradients(batch, objective)
    return {f"model.{key}": tensor for key, tensor in gradients.items()}


def sampler(trial: Trial, run: ObservedRun) -> Finding:
    """The log-probs of the tokens that the updated weights sampled, against the stock model's and the trainer's."""
    updates = trial.observed_step - 1
    rows = [row for row in same_run.rollouts(run.folder) if row["step"] == trial.observed_step]
    fresh = [from_row(row) for row in rows if row["version"] == updates]
    if not (fresh and run.step.weights):
        return Finding("skip", "no episode began at the observed step, or its update was skipped")
    samples = [rollout.example().samples[0] for rollout in fresh]

    def stock(dtype: torch.dtype) -> Tensor:
        return stock_loop(trial, POLICY, run.step.weights[POLICY], dtype).all_values(samples)

    expected, sampled = stock(torch.float32), torch.tensor([each for rollout in fresh for each in rollout.logprobs])
    logged = [row["logprob_gap"] for row in same_run.curve(run.folder) if row.get("logprob_gap") is not None]
    bound = FLOAT32_BOUND if trial.dtype == torch.float32 else _bound(_gap(stock(trial.dtype), expected))
    return Finding.of(max([_gap(sampled, expected), *logged]), bound, "mean gap in log-probs, after an update")


def resume(trial: Trial, run: ObservedRun, folder: Path) -> Finding:
    """A run that was killed and resumed, against `run`, which was left alone."""
    trial.kill_and_resume(folder)
    if not any(event["kind"] == "resume" for event in jsonl.read(folder / EVENTS)):
        return Finding("fail", "the second start did not continue from a checkpoint")
    found = list(same_run.differences(folder, run.folder))
    example = f", such as {found[0]}" if found else ""
    return Finding.of(len(found), 0, f"tensors, metrics and rollouts that differ after SIGKILL{example}")


def export(trial: Trial, run: ObservedRun) -> Finding:
    """The outputs of `model/` and of any `adapter/`, against those of the last checkpoint's weights."""
    samples = [replace(sample, routing=None) for sample in run.step.batch.batch.samples]
    if not samples:
        return Finding("skip", "the observed step has no samples to compare on")
    trained = stock_loop(trial, POLICY, same_run.trained_weights(run.folder)[POLICY])
    expected, bound = trained.all_values(samples), FLOAT32_BOUND
    folders = ["model"] * trial.options.export.merged + ["adapter"] * has_lora(trained.model)
    dtype = find_model(str(run.folder / folders[0])).config.dtype if trial.options.export.dtype == "auto" else None
    if (dtype := dtype or getattr(torch, trial.options.export.dtype, torch.float32)) != torch.float32:
        if has_lora(trained.model):
            merge_lora(trained.model)
        for weight in trained.model.parameters():
            weight.data = weight.data.to(dtype).float()
        bound = _bound(_gap(trained.all_values(samples), expected))
    gaps = torch.tensor([_gap(exported_loop(trial, run.folder / n).all_values(samples), expected) for n in folders])
    return Finding.of(gaps.max().item(), bound, f"mean gap in the outputs of {'/ and '.join(folders)}/")


def learning(run: Path) -> Finding:
    """How far from the full reward the last steps of `tiny.teach` are."""
    wrong = [1 - row["reward"] for row in same_run.curve(run)]
    return Finding.of(statistics.fmean(wrong[-5:]), _MOST_WRONG, f"share of wrong tokens, from {wrong[0]:.2f} at first")


def _bound(rounding: float) -> float:
    """For 16 bits, from how far the stock model in 16 bits is from itself in float32."""
    return max(FLOAT32_BOUND, _ROUNDING_FACTOR * rounding)


def _gap(ours: Tensor, expected: Tensor) -> float:
    return (ours - expected).abs().mean().item()
