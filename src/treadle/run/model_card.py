"""The README.md of an exported model: what it was made from, how, and how well it did. It may be published as it is."""

import json
import re
import shlex
from pathlib import Path, PurePath
from typing import Any

from huggingface_hub import ModelCardData

from treadle.checkpoint.format import Checkpoint
from treadle.report import jsonl
from treadle.report.metrics_file import METRICS
from treadle.report.secrets import redact
from treadle.report.units import number
from treadle.run.settings import default_settings
from treadle.tasks.registry import TASKS

# These say where and how fast a run went, and may name the user's machines and accounts.
_LEFT_OUT = ("out", "log.", "wandb.", "profile.", "save.", "device", "micro_batch_tokens", "data.cache")
_ADDRESSES = ("rollout.url", "rollout.ray_address")


def model_card(checkpoint: Checkpoint, *, adapter: bool = False) -> str:
    record, blueprint = checkpoint.record, checkpoint.record["blueprint"]
    task, settings = record["identity"]["task"], record["settings"]
    flags = _changed_flags(settings, default_settings(TASKS[task]))
    base = _public((blueprint["base"] or [blueprint["name"]])[0])
    on_hub = bool(blueprint["base"] and blueprint["base"][1]) and not blueprint["from_scratch"]
    about = ModelCardData(
        base_model=base if on_hub else None,
        library_name="peft" if adapter else "transformers",
        pipeline_tag="text-classification" if task == "reward" else "text-generation",
        tags=["treadle", task],
    )
    rank, quantize = settings["lora"]["rank"], settings["quantize"]
    facts = {
        "Base model": "none; it began with random weights" if blueprint["from_scratch"] else _code(base),
        "Data": _code(flags.get("data.train", "saved rollouts")),
        "Method": f"`treadle {task}`, " + (f"LoRA of rank {rank}" if rank else "all weights trained"),
        "Steps": f"{checkpoint.step:,}, of {settings['batch_size']} examples each",
    }
    if rank and quantize:
        facts["Quantisation"] = f"It was trained over the base model in {quantize}. " + (
            "Load the base in that form to get the trained model."
            if adapter
            else "The adapter is merged into those quantised weights, and not into the original ones."
        )
    metrics = "".join(f"| {_code(name)} | {number(value)} |\n" for name, value in _metrics(checkpoint).items())
    command = " \\\n  ".join([f"treadle {task}", *(f"--{flag} {shlex.quote(text)}" for flag, text in flags.items())])
    return (
        f"---\n{about.to_yaml()}\n---\n\n# {'A LoRA adapter' if adapter else 'A model'} trained with treadle\n\n"
        + "".join(f"- **{label}:** {text}\n" for label, text in facts.items())
        + (f"\n## Results\n\n| Metric | Value |\n|---|---|\n{metrics}" if metrics else "")
        + "\n## Settings\n\nThis command repeats the run. It gives local files by their names alone.\n\n"
        + "".join(f"    {line}\n" for line in command.splitlines())
    )


def _changed_flags(settings: dict[str, Any], defaults: dict[str, Any]) -> dict[str, str]:
    flags = {}
    for flag, default in defaults.items():
        group, _, key = flag.rpartition(".")
        value = (settings.get(group, {}) if group else settings).get(key, default)
        if value != default and not flag.startswith(_LEFT_OUT):
            value = "ADDRESS" if flag in _ADDRESSES else redact(_public(value))
            flags[flag] = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return flags


def _public(value: Any) -> Any:
    """With the last part of each local path in place of the whole."""
    if isinstance(value, dict):
        return {_public(key): _public(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_public(item) for item in value]
    local = isinstance(value, str) and (PurePath(value).is_absolute() or value.startswith("~/"))
    return PurePath(value).name if local else value


def _metrics(checkpoint: Checkpoint) -> dict[str, float]:
    """The latest values up to the checkpoint's step."""
    path: Path = checkpoint.path.resolve().parent.parent / METRICS
    rows = [row for row in jsonl.read(path) if row["step"] <= checkpoint.step]
    latest = {name: value for row in rows for name, value in row.items() if jsonl.is_number(value)}
    return {name: value for name, value in latest.items() if re.match(r"(loss|reward)$|(eval|test|benchmark)/", name)}


def _code(text: str) -> str:
    return "`" + re.sub(r"[`|\s]+", " ", text) + "`"
