"""Writes the README.md of an exported model: what it was made from, how, and how well it did.

The card may be published as it is, so it holds no secrets, no addresses and no paths of the user's machine.
"""

import json
import re
import shlex
from typing import Any

from huggingface_hub import ModelCardData

from treadle.checkpoint.blueprint import base_of
from treadle.checkpoint.format import Checkpoint
from treadle.checkpoint.history import history_of, public_name
from treadle.plurals import counted
from treadle.report import jsonl
from treadle.report.metrics_file import METRICS
from treadle.report.secrets import redact
from treadle.report.units import number
from treadle.run.settings import default_settings
from treadle.tasks.registry import TASKS

# Flags that begin so say only where and how fast a run went, and may name the user's machines and accounts.
_LEFT_OUT = ("out", "log.", "wandb.", "profile.", "save.", "device", "micro_batch_tokens", "data.cache")
_ADDRESSES = ("rollout.url", "rollout.ray_address")
_SHOWN_METRICS = re.compile(r"(loss|reward)$|(eval|test|benchmark)/")


def model_card(checkpoint: Checkpoint, *, adapter: bool = False) -> str:
    """Return the card of a checkpoint's merged model, or of its `adapter`, in Markdown."""
    task = checkpoint.record["identity"]["task"]
    flags = _changed_flags(checkpoint.record["settings"], default_settings(TASKS[task]))
    title = "A LoRA adapter" if adapter else "A model"

    lines = ["---", _metadata(checkpoint, task, adapter=adapter), "---", ""]
    lines += [f"# {title} trained with treadle", ""]
    lines += [f"- **{label}:** {text}" for label, text in _facts(checkpoint, flags, adapter=adapter).items()]
    metrics = _latest_metrics(checkpoint)
    if metrics:
        lines += ["", "## Results", "", "| Metric | Value |", "|---|---|"]
        lines += [f"| {_as_code(name)} | {number(value)} |" for name, value in metrics.items()]
    lines += ["", "## Settings", "", "This command repeats the run. It gives local files by their names alone.", ""]
    lines += [f"    {line}" for line in _command(task, flags).splitlines()]
    return "\n".join(lines) + "\n"


def _metadata(checkpoint: Checkpoint, task: str, *, adapter: bool) -> str:
    """Return the YAML at the top of a card, which the hub reads."""
    blueprint = checkpoint.record["blueprint"]
    history = history_of(checkpoint)
    base_model = history.base_model if history.base_is_on_hub else None
    if adapter:  # The hub would offer to load the adapter on this model, so it must be the very one that it goes on.
        name, commit = blueprint["base"] or (None, None)
        base_model = name if commit else None
    metadata = ModelCardData(
        base_model=base_model,
        library_name="peft" if adapter else "transformers",
        pipeline_tag="text-classification" if task in ("reward", "classify") else "text-generation",
        tags=["treadle", task],
    )
    return metadata.to_yaml()


def _facts(checkpoint: Checkpoint, flags: dict[str, str], *, adapter: bool) -> dict[str, str]:
    blueprint = checkpoint.record["blueprint"]
    settings = checkpoint.record["settings"]
    task = checkpoint.record["identity"]["task"]
    rank = settings["lora"]["rank"]
    history = history_of(checkpoint)
    base = _as_code(history.base_model) if history.base_model else "none; it began with random weights"
    earlier_tasks = history.tasks[:-1]
    if earlier_tasks:
        base += ", then trained with " + " and then ".join(f"`treadle {earlier}`" for earlier in earlier_tasks)
    method = f"LoRA of rank {rank}" if rank else "all weights trained"
    data = flags.get("data.train", "saved rollouts")
    if "data.train" not in flags and "rollout.saved" not in flags:  # The environment has brought its own tasks.
        data = flags.get("rollout.environment", data)
    facts = {
        "Base model": base,
        "Data": _as_code(data),
        "Method": f"`treadle {task}`, {method}",
        "Steps": f"{checkpoint.step:,}, of {counted(settings['batch_size'], 'example')} each",
    }
    rests_on_earlier_stage = bool(earlier_tasks) and _adapter_base(checkpoint) != history.base_model
    if adapter and rests_on_earlier_stage:
        facts["Goes on"] = f"{_as_code(_adapter_base(checkpoint))}, the result of that earlier training"
    if history.quantize:
        if adapter and rests_on_earlier_stage and blueprint["history"]["quantize"] == history.quantize:
            consequence = "The earlier result holds those quantised values, so load it without quantising it again."
        elif adapter:
            consequence = "Load the base in that form to get the trained model."
        else:
            consequence = "The adapter is merged into those quantised weights, and not into the original ones."
        facts["Quantisation"] = f"It was trained over the base model in {history.quantize}. {consequence}"
    return facts


def _adapter_base(checkpoint: Checkpoint) -> str:
    """Return the public name of the model that the checkpoint's adapter goes on."""
    name, _ = base_of(checkpoint)
    return public_name(name)


def _command(task: str, flags: dict[str, str]) -> str:
    arguments = [f"--{flag} {shlex.quote(value)}" for flag, value in flags.items()]
    return " \\\n  ".join([f"treadle {task}", *arguments])


def _changed_flags(settings: dict[str, Any], defaults: dict[str, Any]) -> dict[str, str]:
    """Return the flags that differ from their defaults, with each value as it would be typed and may be published."""
    flags = {}
    for flag, default in defaults.items():
        group, _, key = flag.rpartition(".")
        values = settings.get(group, {}) if group else settings
        value = values.get(key, default)
        if value == default or flag.startswith(_LEFT_OUT):
            continue
        if flag in _ADDRESSES:
            flags[flag] = "ADDRESS"
            continue
        public = redact(_without_paths(value))
        flags[flag] = public if isinstance(public, str) else json.dumps(public, ensure_ascii=False)
    return flags


def _without_paths(value: Any) -> Any:
    """Return a setting with the last part of each local path in place of the whole path."""
    if isinstance(value, dict):
        return {_without_paths(key): _without_paths(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_paths(item) for item in value]
    if isinstance(value, str):
        return public_name(value)
    return value


def _latest_metrics(checkpoint: Checkpoint) -> dict[str, float]:
    """Return the last value, up to the checkpoint's step, of the loss, the reward and each metric of an evaluation."""
    run_folder = checkpoint.path.resolve().parent.parent
    latest: dict[str, float] = {}
    for row in jsonl.read(run_folder / METRICS):
        if row["step"] <= checkpoint.step:
            latest |= {name: value for name, value in row.items() if jsonl.is_number(value)}
    return {name: value for name, value in latest.items() if _SHOWN_METRICS.match(name)}


def _as_code(text: str) -> str:
    """Return text as Markdown code, without the characters that would end the code or a table's cell."""
    one_line = re.sub(r"[`|\s]+", " ", text)
    return f"`{one_line}`"
