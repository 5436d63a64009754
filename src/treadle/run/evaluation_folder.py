"""Looks after the folder in which `treadle eval` leaves its results."""

import json
import logging
from pathlib import Path

from treadle.checkpoint.marker import is_run
from treadle.errors import InputError, require
from treadle.files import write_atomically
from treadle.report import jsonl

logger = logging.getLogger(__name__)

_METRICS_FILE = "metrics.json"
_METRIC_PREFIXES = ("eval/", "test/", "benchmark/")


def make_evaluation_folder(out: str | Path | None) -> Path | None:
    """Create the folder that `--out` names, and return it. Return None if no results are to be written."""
    if out is None:
        return None
    folder = Path(out).expanduser().absolute()
    if is_run(folder):
        # This happens when a run's own config.yaml is used to evaluate it, since that file names the run as `out`.
        logger.warning("%s is a training run, so nothing is written there. To keep results, name another --out.", out)
        return None
    try:
        folder.mkdir(parents=True, exist_ok=True)
        may_write = _may_overwrite(folder / _METRICS_FILE)
    except OSError as error:
        raise InputError(f"--out {out} cannot be written: {error.strerror}.") from None
    require(
        may_write,
        f"--out {out} holds a {_METRICS_FILE} that is not an evaluation's, and will not be overwritten. "
        "Name another folder.",
    )
    return folder


def _may_overwrite(file: Path) -> bool:
    """Return whether the file is missing, or holds nothing but the metrics of an earlier evaluation."""
    if not file.exists():
        return True
    metrics = jsonl.decode(file.read_bytes())
    if metrics is None:
        return False
    return all(name.startswith(_METRIC_PREFIXES) for name in metrics)


def write_metrics(folder: Path, metrics: dict[str, float]) -> None:
    text = json.dumps(jsonl.plain(metrics), indent=2)
    write_atomically(folder / _METRICS_FILE, text + "\n")
    logger.info("The results are in %s.", folder)
