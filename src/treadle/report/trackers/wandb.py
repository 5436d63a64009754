"""Logs the metrics to Weights & Biases, as one W&B run however often training resumes."""

import logging
import shutil
import uuid
from pathlib import Path
from typing import TYPE_CHECKING

from treadle.loop.callback import Outcome
from treadle.report import jsonl
from treadle.report.jsonl import JsonObject
from treadle.report.metrics_file import METRICS
from treadle.report.options import WandbOptions
from treadle.report.secrets import redact
from treadle.report.trackers.tracker import Tracker

if TYPE_CHECKING:
    from wandb import Run

logger = logging.getLogger(__name__)


class Wandb(Tracker):
    """Sends the metrics to W&B, or keeps them in the run's folder for `wandb sync`.

    Online, each start sends the rows that the server lacks, since W&B's history cannot be truncated.
    Offline, each start writes the whole run anew, since `wandb sync` does not join the logs of several starts.
    """

    name = "W&B"
    run: "Run"  # started by `open`

    def __init__(self, options: WandbOptions, settings: JsonObject) -> None:
        self.options = options
        self.settings = settings
        self.last_step = -1  # the last step that W&B has
        self.sent_names: set[str] = set()  # the metrics that W&B has for that step

    def open(self, folder: Path) -> None:
        import wandb

        logs = folder / "wandb"
        run_id = _run_id(logs)
        for earlier in logs.glob(f"offline-run-*-{run_id}*"):
            shutil.rmtree(earlier)
        arguments = dict(vars(self.options))
        arguments["name"] = self.options.name or folder.resolve().name
        self.run = wandb.init(
            **redact(arguments),
            id=run_id,
            resume=None if self.options.mode == "offline" else "allow",
            dir=folder,
            config=redact(jsonl.plain(self.settings)),
            allow_val_change=True,
            reinit="create_new",
            # Each of these would copy text that nothing has masked: the console, the command line, git remotes.
            settings=wandb.Settings(
                console="off",
                x_disable_meta=True,
                x_save_requirements=False,
                disable_git=True,
                save_code=False,
                silent=True,
            ),
        )
        # W&B's own step cannot take a second row, such as an evaluation made after a resume.
        self.run.define_metric("*", step_metric="step")
        if self.run.offline:
            logger.info("W&B: offline, in %s", logs)
        else:
            logger.info("W&B: %s", self.run.url)
        if self.run.resumed:
            on_server = {"step": -1, **dict(self.run.summary)}
            if self._is_new(on_server):
                self._mark_sent(on_server)
        for row in jsonl.read(folder / METRICS):
            self.write(row)

    def write(self, row: JsonObject) -> None:
        metrics = jsonl.scalars(row)
        if self._is_new(metrics):
            self._mark_sent(metrics)
            self.run.log(metrics)

    def close(self, outcome: Outcome) -> None:
        exit_code = 1 if outcome == "failed" else 0
        self.run.finish(exit_code=exit_code)

    def _is_new(self, row: JsonObject) -> bool:
        """Return whether a row is from a later step than W&B has, or adds a metric to the last step that it has."""
        if row["step"] == self.last_step:
            return not self.sent_names.issuperset(row)
        return row["step"] > self.last_step

    def _mark_sent(self, row: JsonObject) -> None:
        if row["step"] > self.last_step:
            self.last_step = row["step"]
            self.sent_names.clear()
        self.sent_names.update(row)


def _run_id(logs: Path) -> str:
    """Return the W&B run's id. It is kept in a file, since it must outlive a kill before the first checkpoint."""
    path = logs / "run_id"
    if not path.exists() or not path.stat().st_size:
        logs.mkdir(exist_ok=True)
        path.write_text(uuid.uuid4().hex[:12])
    return path.read_text().strip()
