"""Checks every setting as the start of a run would, but without loading weights or making its folder."""

import hashlib
import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from treadle.commands.sweep.grid import Setting, naming_the_setting
from treadle.distributed.mesh import Mesh
from treadle.engine.hardware import choose_device, choose_dtype
from treadle.engine.patterns import matching
from treadle.model.loading.source import ModelSource
from treadle.report.run_log import console_log
from treadle.report.secrets import redact
from treadle.rollout.user_code import UserFiles
from treadle.run import base_model
from treadle.run.evaluation import check_best_metric, open_scored_replies, validation_metric_names
from treadle.run.flag_effects import require_effects
from treadle.run.input_needs import input_needs
from treadle.run.inputs import new_task, open_inputs, with_loaded_objective
from treadle.run.launching import layout_of_run
from treadle.run.sizing.weightless import weightless_models
from treadle.tasks.context import Context
from treadle.tasks.needs import decay_need
from treadle.tasks.options import LanguageOptions
from treadle.tasks.task import Task


@dataclass(frozen=True, kw_only=True)
class CheckedSetting:
    """What the check has found out about one setting."""

    length: int | None  # the steps of its whole run, if they are known
    identity: dict[str, str]  # describes its model and its data
    metrics: list[str]  # those that its validation reports, such as eval/loss
    valid_rows: str  # a digest of the validation rows' ids
    valid_tokens: str  # a digest of the tokens that a validation loss is taken over


def check_settings(settings: Sequence[Setting]) -> list[CheckedSetting]:
    """Refuse the first setting that a run would refuse. This also fills the token cache, which the trials share."""
    checked = []
    with console_log(settings[0].options.log.level):
        _print_each_message_once()
        for setting in settings:
            with naming_the_setting(setting.values), ExitStack() as resources:
                checked.append(_check(setting.options, resources))
    return checked


def _print_each_message_once() -> None:
    """Most settings read the same data, and would each say so."""
    seen = set()

    def is_new(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        was_seen = message in seen
        seen.add(message)
        return not was_seen

    for handler in logging.getLogger("treadle").handlers:
        handler.addFilter(is_new)


def _check(options: LanguageOptions, resources: ExitStack) -> CheckedSetting:
    """Go through the first three stages of `_train_on_rank`, in run/language.py, and build the models' outlines."""
    device = choose_device(options.device)
    layout_of_run(options, device)
    user_files = UserFiles()
    options = with_loaded_objective(options, user_files)
    source, tokenizer, corpus = open_inputs(options)
    require_effects(options, input_needs(options, source, corpus))
    scratch = resources.enter_context(TemporaryDirectory(prefix="treadle-"))
    context = Context(
        tokenizer=tokenizer,
        corpus=corpus,
        device=device,
        mesh=Mesh(),
        resources=resources,
        folder=Path(scratch),  # A task that has no folder takes itself for an evaluation.
        files=user_files,
    )
    task = new_task(options, context, source)
    check_best_metric(task)
    open_scored_replies(task)
    open_scored_replies(task)
    length = options.steps or task.steps_in(options.epochs or 1)
    require_effects(options, [decay_need(options, length=length)])
    _check_models(task, source)

    valid_rows, valid_tokens = _validation_digests(task)
    identity = task.identity() | base_model.identity(options, source) | {"validation data": corpus.valid_identity}
    return CheckedSetting(
        length=length,
        identity=redact(identity),
        metrics=validation_metric_names(task),
        valid_rows=valid_rows,
        valid_tokens=valid_tokens,
    )


def _check_models(task: Task[LanguageOptions], source: ModelSource) -> None:
    """Refuse LoRA targets, and patterns of parameters' names, that the task's models do not have."""
    options = task.options
    roles = weightless_models(task, source, choose_dtype(options.precision, task.context.device))
    models = [role.model for role in roles.values()]
    matching(models, options.optim.no_decay, flag="--optim.no_decay")
    matching(models, options.optim.lr_scale, flag="--optim.lr_scale")


def _validation_digests(task: Task[LanguageOptions]) -> tuple[str, str]:
    """Return a digest of the rows that a validation reads, and one of the tokens that it scores, with their weights."""
    rows = hashlib.sha256()
    tokens = hashlib.sha256()
    weights = hashlib.sha256()
    for examples in task.context.corpus.valid.values():
        for example in examples[: task.options.eval.max_examples]:
            rows.update(f"{example.id},".encode())
            for sample in example.samples:
                tokens.update(sample.tokens[sample.scored].tobytes())
                weights.update(sample.scored_weights().tobytes())
    if task.scalar_head:  # Such a loss has one term for each row, whatever the row's tokens are.
        return rows.hexdigest(), rows.hexdigest()
    return rows.hexdigest(), tokens.hexdigest() + weights.hexdigest()
