"""Turns a language task's validation sets, test sets and benchmarks into the evaluators that the loop calls."""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from treadle.data.held_out_prompts import Role
from treadle.data.sample import Example
from treadle.errors import import_extra, require
from treadle.files import write_atomically
from treadle.loop.callback import Callback
from treadle.loop.evaluation import Evaluators
from treadle.loop.trainer import Trainer
from treadle.report import jsonl
from treadle.rollout.metrics import evaluation_metric_names
from treadle.rollout.rewards.identity import reward_identity
from treadle.run.lifecycle import Run, require_validation
from treadle.tasks.models import LoadedModels
from treadle.tasks.options import GenerativeOptions, LanguageOptions
from treadle.tasks.sample_replies import SampleReplies
from treadle.tasks.scored_replies import ScoredReplies
from treadle.tasks.task import Evaluator, Measured, Task

logger = logging.getLogger(__name__)

_REPLIES_FOLDER = "eval"
_REPLIES_FILE = re.compile(r"(?:valid|test)-(?:.*-)?step-(?P<step>\d+)\.jsonl")


class Evaluations(Callback):
    """Measures the model on each validation or test set, and writes any replies that it generates to `folder`/eval/."""

    def __init__(
        self,
        task: Task[LanguageOptions],
        models: LoadedModels,
        evaluator: Evaluator,
        folder: Path | None,
        scored_replies: ScoredReplies | None,
    ) -> None:
        options = task.options.eval
        corpus = task.context.corpus
        if options.replies or options.samples > 1:
            require(
                corpus.valid or corpus.test,
                "--eval.replies and --eval.samples need held-out data. Pass --data.valid or --data.valid_share.",
            )
        self._context = task.context
        self._options = options
        self._evaluator = evaluator
        self._folder = folder
        # The metrics of two evaluations can be compared only if this text is the same for both.
        self.identity = corpus.valid_identity
        if options.samples > 1:
            self.identity += f" {options.samples} {options.pass_reward}"
        if isinstance(task.options, GenerativeOptions) and options.reward is not None:
            self.identity += f" {reward_identity(options.reward, task.options.judge)} {options.max_new_tokens}"

        self.callbacks: dict[str, Callback] = {"replies": self}
        self._reward_evaluators: dict[tuple[Role, str], Callable[[], Measured]] = {}  # by each set's role and name
        self._sample_replies = None
        if scored_replies is not None:
            evaluate = scored_replies.evaluator(models)
            for key, prompts in scored_replies.prompts.items():
                self._reward_evaluators[key] = partial(evaluate, prompts)
            self.callbacks |= scored_replies.callbacks
        elif options.replies:
            self._sample_replies = SampleReplies(task.context, models, options)
        self.benchmarks = _benchmark_evaluators(task, models)

    def on_start(self, trainer: Trainer) -> None:
        """Delete the replies of steps after the checkpoint that the run resumes from. A killed run may leave such."""
        if not trainer.ranks.first:
            return
        for file in (trainer.folder / _REPLIES_FOLDER).glob("*.jsonl"):
            match = _REPLIES_FILE.fullmatch(file.name)
            if match and int(match["step"]) > trainer.state.step:
                file.unlink()

    def of(self, role: Role) -> Evaluators:
        """Return an evaluator for each validation set, or for each test set, by the set's name."""
        corpus = self._context.corpus
        data_sets = corpus.valid if role == "valid" else corpus.test
        limit = self._options.max_examples
        return {name: partial(self._measure, role, name, examples[:limit]) for name, examples in data_sets.items()}

    def _measure(self, role: Role, set_name: str, examples: Sequence[Example]) -> dict[str, float]:
        measured = self._evaluator(examples)
        metrics = measured.metrics
        replies = measured.replies
        if (role, set_name) in self._reward_evaluators:
            scored = self._reward_evaluators[role, set_name]()
            metrics = scored.metrics | metrics
            replies = scored.replies
        if self._sample_replies:
            replies = self._sample_replies(examples)
        if replies and self._folder:
            path = self._folder / _REPLIES_FOLDER / self._replies_file_name(role, set_name)
            self._context.mesh.ranks.run_on_first(partial(self._write_replies, path, replies))
        return metrics

    def _replies_file_name(self, role: Role, set_name: str) -> str:
        parts: list[str] = [role]
        if set_name:
            parts.append(quote(set_name, safe=""))
        in_training_run = self._context.folder is not None
        if in_training_run:
            parts.append(f"step-{self._context.state.step:08d}")
        return "-".join(parts) + ".jsonl"

    def _write_replies(self, path: Path, replies: Sequence[dict[str, Any]]) -> None:
        step = self._context.state.step
        lines = [jsonl.encode({"step": step, **row}) for row in replies]
        write_atomically(path, b"".join(lines).decode())
        if self._sample_replies:
            logger.info("The replies are in %s. The first is %.200r", path, replies[0]["text"])


def open_scored_replies(task: Task[LanguageOptions]) -> ScoredReplies | None:
    """Return what `--eval.reward` needs, or None without that flag. A task that samples rollouts applies it itself."""
    options = task.options
    if isinstance(options, GenerativeOptions) and options.eval.reward is not None and not options.trains_on_rollouts:
        return ScoredReplies(options, task.context)
    return None


def _benchmark_evaluators(task: Task[LanguageOptions], models: LoadedModels) -> Evaluators:
    """Return one evaluator that runs all of `--eval.benchmarks` through lm-eval, or none if that flag is not set."""
    options = task.options.eval
    if not options.benchmarks:
        return {}
    require(not task.scalar_head, "--eval.benchmarks needs a model that predicts tokens.")
    # That module imports lm-eval, which is optional.
    suite = import_extra("treadle.run.benchmarks.suite", "eval", "--eval.benchmarks")
    return {"": suite.Benchmarks(task.options, task.context, models).measure}


def with_stored_benchmark_settings(options: LanguageOptions, run: Run) -> LanguageOptions:
    """Return the options with the way of prompting that a resumed run's benchmarks began with. Refuse another way."""
    if run.stored_record is None or not options.eval.benchmarks:
        return options
    stored = run.stored_record["settings"]["eval"]
    if not stored.get("benchmarks"):
        return options
    kept = {name: stored[name] for name in ("benchmark_chat", "benchmark_shots")}
    changed = [f"--eval.{name}" for name in kept if getattr(options.eval, name) not in (None, kept[name])]
    require(
        not changed,
        f"{run.folder.path} began with another {' and '.join(changed)}, so its benchmarks' curves would join figures "
        "that cannot be compared. Undo the change, and use `treadle eval` to measure the run in another way.",
    )
    return replace(options, eval=replace(options.eval, **kept))


def check_best_metric(task: Task[LanguageOptions]) -> None:
    """Refuse a `--save.best` that no validation will report, and other flags that need validation data without it."""
    require_validation(task.options, given=bool(task.context.corpus.valid))
    best = task.options.save.best
    if not best or task.options.objective is not None:  # The metrics of a user's objective are not known beforehand.
        return
    known = validation_metric_names(task)
    # A metric may have parts below it, as eval/reward has one for each reward function.
    is_known = any(best == name or best.startswith(f"{name}/") for name in known)
    require(is_known, f"--save.best: no evaluation gives {best}. There are: {', '.join(known)}.")


def validation_metric_names(task: Task[LanguageOptions]) -> list[str]:
    """Return the metrics that each validation will report, such as eval/loss."""
    options = task.options.eval
    names = []
    for set_name, examples in task.context.corpus.valid.items():
        metrics = task.eval_metrics
        has_prompts = not all(example.is_document for example in examples[:2])  # Documents and chats alternate.
        if options.reward is not None and has_prompts:
            metrics += evaluation_metric_names(options.samples)
        prefix = f"eval/{set_name}" if set_name else "eval"
        names += [f"{prefix}/{metric}" for metric in dict.fromkeys(metrics)]
    return names
