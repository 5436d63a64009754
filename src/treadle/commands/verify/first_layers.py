"""A model that is too large for the plain loop is replaced by its first layers."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import GenerationConfig

from treadle.checkpoint.restore import find_source
from treadle.commands.verify.stock import other_models, starting_model
from treadle.commands.verify.trial import Trial
from treadle.data.images.reader import FILES as PROCESSOR_FILES
from treadle.model.backbone import layers_of
from treadle.model.loading.lora import has_lora, merge_lora
from treadle.model.loading.source import ModelSource
from treadle.model.probing.tiny_model import keep_first_layers
from treadle.tasks.registry import PPO

# For each trained parameter, in memory as on the disk: AdamW's state in three checkpoints, exports and gradients.
_BYTES = 64


def most_parameters(trial: Trial, folder: Path) -> int:
    """The size of the largest model whose checks fit in host memory, on one device and on the disk."""
    free = [psutil.virtual_memory().available, shutil.disk_usage(folder).free]
    free += [torch.cuda.mem_get_info()[0]] if trial.device.type == "cuda" else []
    return min(free) // _BYTES // (2 if isinstance(trial.options, PPO) else 1)


def fitted(trial: Trial, folder: Path) -> tuple[Trial, str | None]:
    """The trial itself, or else one on as many layers as fit, saved in `folder`, and a sentence that says so."""
    options, source = trial.options, starting_model(trial.options)
    skeleton, most = source.skeleton(), most_parameters(trial, folder)
    if skeleton.num_parameters() <= most:
        return trial, None
    layers = layers_of(skeleton)
    per_layer = sum(weight.numel() for weight in layers.parameters()) / len(layers)
    wanted = max(int(len(layers) - (skeleton.num_parameters() - most) / per_layer), 2, trial.layout.stages)
    depth = keep_first_layers(skeleton.config.get_text_config(), wanted)
    if depth == len(layers):
        return trial, None

    changes: dict[str, Any] = {"model": skeleton.config.to_dict(), "revision": None}
    if not options.from_scratch:
        changes["model"] = _saved(source, depth, folder / "policy")
    for file in filter(None, map(source.processor.file, PROCESSOR_FILES)) if source.towers and source.processor else ():
        shutil.copyfile(file, folder / "policy" / file.name)
        source.tokenizer().save_pretrained(folder / "policy")
    if options.tokenizer is None:
        changes["tokenizer"] = folder / "tokenizer"
        source.tokenizer().save_pretrained(changes["tokenizer"])
    for role, name in other_models(options).items():
        if name:  # the task's own group of flags has one for each role
            changes[options.task] = replace(
                getattr(options, options.task), **{role: _other(name, depth, folder / role)}
            )
    return trial.changed(**changes), f"first {depth} of {len(layers)} layers only, as the whole model is too large here"


def _other(name: str, depth: int, folder: Path) -> str:
    source = find_source(name)
    source.tokenizer().save_pretrained(folder)
    return _saved(source, depth, folder)


def _saved(source: ModelSource, depth: int, folder: Path) -> str:
    if not (source.checkpoint or source.adapter_rank):  # then the later layers are never read
        keep_first_layers(source.config.get_text_config(), depth)
    model = source.load(None)
    if has_lora(model):
        merge_lora(model)
    layers = layers_of(model)
    del layers[keep_first_layers(model.config.get_text_config(), depth) :]
    if model.can_generate():  # transformers refuses to save some sampling settings that it loads
        model.generation_config = GenerationConfig(eos_token_id=model.generation_config.eos_token_id)
    model.save_pretrained(folder)
    return str(folder)
