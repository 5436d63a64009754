"""A language task's evaluations as the loop takes them, and the files in which their replies are kept."""

import json
import logging
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote

from treadle.checkpoint.marker import is_run
from treadle.data.sample import Example
from treadle.errors import InputError, extra, require
from treadle.files import write_atomically
from treadle.loop.callback import Callback
from treadle.loop.evaluation import Evaluators
from treadle.loop.trainer import Trainer
from treadle.report import jsonl
from treadle.tasks.options import LanguageOptions
from treadle.tasks.sample_replies import SampleReplies
from treadle.tasks.task import Evaluator, LoadedModels, Task

logger = logging.getLogger(__name__)

REPLIES, METRICS = "eval", "metrics.json"
_OF_A_STEP = re.compile(r"(?:valid|test)-(?:.*-)?step-(\d+)\.jsonl")


class Evaluations(Callback):
    """Measures each validation or test set, and writes the replies to it, if there are any, to `folder`/eval/."""

    def __init__(
        self, task: Task[LanguageOptions], models: LoadedModels, evaluator: Evaluator, folder: Path | None
    ) -> None:
        self._context, self._options, self._evaluator, self._folder = task.context, task.options.eval, evaluator, folder
        corpus, generating = task.context.corpus, self._options.replies or self._options.samples > 1
        require(
            corpus.valid or corpus.test or not generating,
            "--eval.replies and --eval.samples need held-out data. Pass --data.valid or --data.valid_share.",
        )
        # What must stay the same for two evaluations to be comparable.
        sampled = f" {self._options.samples} {self._options.pass_reward}" if self._options.samples > 1 else ""
        self.identity = corpus.valid_identity + sampled
        self._samples = SampleReplies(task.context, models, self._options) if self._options.replies else None
        self._in_run = False
        self.benchmarks: Evaluators = {}
        if self._options.benchmarks:
            require(not task.scalar_head, "--eval.benchmarks needs a model that predicts tokens.")
            module = extra("treadle.run.benchmarks", "eval", "--eval.benchmarks")
            self.benchmarks = {
                "": partial(module.Benchmarks(self._options).measure, module.LiveModel(task.context, models))
            }

    def on_start(self, trainer: Trainer) -> None:
        """Remove the replies that a start which was killed wrote beyond its last checkpoint."""
        self._in_run = True
        for file in (trainer.folder / REPLIES).glob("*.jsonl") if trainer.ranks.first else ():
            if (name := _OF_A_STEP.fullmatch(file.name)) and int(name[1]) > trainer.state.step:
                file.unlink()

    def of(self, role: Literal["valid", "test"]) -> Evaluators:
        sets, most = getattr(self._context.corpus, role), self._options.max_examples
        return {name: partial(self._measure, role, name, examples[:most]) for name, examples in sets.items()}

    def _measure(self, role: str, name: str, examples: Sequence[Example]) -> dict[str, float]:
        metrics, replies = self._evaluator(examples)
        if self._samples:
            replies = self._samples(examples)
        if replies and self._folder:
            self._context.mesh.ranks.decide(partial(self._write, self._folder, role, name, replies))
        return metrics

    def _write(self, folder: Path, role: str, name: str, replies: Sequence[dict[str, Any]]) -> None:
        step = self._context.state.step
        parts = (role, quote(name, safe=""), f"step-{step:08d}" if self._in_run else "")
        path = folder / REPLIES / f"{'-'.join(filter(None, parts))}.jsonl"
        write_atomically(path, b"".join(jsonl.encode({"step": step, **row}) for row in replies).decode())
        if self._samples:
            logger.info("The replies are in %s. The first is %.200r", path, replies[0]["text"])


def results_folder(out: str | Path | None) -> Path | None:
    """Make the folder for the results of `evaluate`. A run's own config.yaml names the run, which is spared."""
    if out is None:
        return None
    folder = Path(out).expanduser().absolute()
    if is_run(folder):
        logger.warning("%s is a training run, so nothing is written there. To keep results, name another --out.", out)
        return None
    try:
        folder.mkdir(parents=True, exist_ok=True)
        earlier = jsonl.decode((folder / METRICS).read_bytes()) if (folder / METRICS).exists() else {}
    except OSError as error:
        raise InputError(f"--out {out} cannot be written: {error.strerror}.") from None
    require(
        earlier is not None and all(key.startswith(("eval/", "test/", "benchmark/")) for key in earlier),
        f"--out {out} holds a {METRICS} that is not an evaluation's, and will not be overwritten. Name another folder.",
    )
    return folder


def write_metrics(folder: Path, metrics: dict[str, float]) -> None:
    write_atomically(folder / METRICS, json.dumps(jsonl.plain(metrics), indent=2) + "\n")
    logger.info("The results are in %s.", folder)
