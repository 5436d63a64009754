"""The metrics as one Weights & Biases run."""

import json
import logging
import uuid
from pathlib import Path
from typing import Any

from treadle.loop.callback import Outcome
from treadle.report import jsonl
from treadle.report.metrics_file import METRICS
from treadle.report.options import WandbOptions
from treadle.report.secrets import redact
from treadle.report.tracker import Tracker

logger = logging.getLogger(__name__)


class Wandb(Tracker):
    """W&B's history cannot be cut back, so the rows that a resume repeats are not sent again.

    The run's id and the last row sent are kept in a file, since both must outlive a kill between checkpoints.
    """

    name = "W&B"

    def __init__(self, options: WandbOptions, settings: dict[str, Any]) -> None:
        self.options = options
        self.settings = settings
        self.run: Any = None

    def open(self, folder: Path) -> None:
        import wandb

        self.path = folder / "wandb" / "sent.json"
        self.path.parent.mkdir(exist_ok=True)
        self.sent = next(jsonl.read(self.path), {"id": uuid.uuid4().hex[:12], "step": -1, "keys": []})
        self._remember()
        self.run = wandb.init(
            **redact(vars(self.options) | {"name": self.options.name or folder.resolve().name}),
            id=self.sent["id"],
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
        logger.info("W&B: %s", f"offline, in {self.path.parent}" if self.run.offline else self.run.url)
        for row in jsonl.read(folder / METRICS):
            self.write(row)

    def write(self, row: dict[str, Any]) -> None:
        keys = self.sent["keys"] if row["step"] == self.sent["step"] else []
        if row["step"] < self.sent["step"] or row.keys() <= set(keys):
            return
        self.run.log(jsonl.scalars(row))
        self.sent |= {"step": row["step"], "keys": sorted({*keys, *row})}
        self._remember()

    def close(self, outcome: Outcome) -> None:
        if self.run:
            self.run.finish(exit_code=int(outcome == "failed"))

    def _remember(self) -> None:
        partial = self.path.with_suffix(".partial")
        partial.write_text(json.dumps(self.sent))
        partial.replace(self.path)
