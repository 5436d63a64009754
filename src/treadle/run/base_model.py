"""How a resume finds the starting model again, and when the run keeps a copy of it in base/."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from treadle.checkpoint.format import MANIFEST
from treadle.checkpoint.marker import is_run
from treadle.checkpoint.restore import BASE, find_source
from treadle.errors import require
from treadle.model.backbone import Model, tower_weights
from treadle.model.loading.memory import memory_source
from treadle.model.loading.source import ModelSource, find_model
from treadle.model.loading.vocabulary import trained_rows
from treadle.model.weights.export import export_model
from treadle.model.weights.folder import contents_of, write_folder
from treadle.model.weights.stream import own_type
from treadle.run.lifecycle import Run
from treadle.run.settings import stored_settings
from treadle.tasks.options import LanguageOptions


def model_source(options: LanguageOptions, run: Run | None = None, *, towers: bool = False) -> ModelSource:
    """The model that `--model` names. For the same flags, a resume gets the one that its first start got."""
    assert options.model is not None
    if options.model_in_memory:
        return _in_memory(options.model, options)
    pinned, revision = run.pinned.get("origin") if run else None, options.revision
    if run and run.earlier and pinned and _asked(options) in pinned["asked"]:
        revision, base, identity = pinned["revision"], run.folder.path / BASE, run.earlier["identity"]
        if pinned["checkpoint"] and base.is_dir():  # that run may since have gone on, and pruned the checkpoint
            own = {"name": pinned["checkpoint"], "config_identity": identity["the model's config"]}
            return replace(
                find_model(str(base), towers=towers), **own, identity=lambda: identity["the model"], checkpoint=True
            )
    return find_source(options.model, revision=revision, weights=not options.from_scratch, towers=towers)


def _in_memory(model: Model, options: LanguageOptions) -> ModelSource:
    source = memory_source(model, share=bool(options.lora.rank))
    trainable = {name for name, weight in source.skeleton().named_parameters() if weight.requires_grad}
    frozen = sorted(name for name, weight in model.named_parameters() if name in trainable and not weight.requires_grad)
    require(
        len(frozen) in (0, len(trainable)) or options.lora.rank or options.optim.freeze,
        f"Some weights of the model in memory are frozen, such as {', '.join(frozen[:2])}, and treadle would train "
        "them. Name them in OptimOptions(freeze=[...]), or call model.requires_grad_(True).",
    )
    return source


def skeleton(options: LanguageOptions) -> Model:
    """The model without weights. A run that has begun may have its own copy, and what it started from may be gone."""
    base = Path(options.out or "").expanduser() / BASE
    return (find_model(str(base)) if is_run(base.parent) and base.is_dir() else model_source(options)).skeleton()


def pin(options: LanguageOptions, source: ModelSource, run: Run) -> dict[str, Any]:
    """What checkpoints store for `model_source`: the flags that have named this model, and what they stood for."""
    asked = [_asked(options), _asked(resolved(options, source))]
    known = run.pinned.get("origin", {}).get("asked", [])
    known = known + [each for each in asked if each not in known]
    return {"asked": known, "revision": source.revision, "checkpoint": source.name if source.checkpoint else None}


def resolved(options: LanguageOptions, source: ModelSource) -> LanguageOptions:
    """The options with the exact checkpoint or hub commit in place of a run's folder or a branch."""
    return replace(options, model=source.name if source.checkpoint else options.model, revision=source.revision)


def _asked(options: LanguageOptions) -> list[Any]:
    return [stored_settings(options)["model"], options.revision]


def identity(options: LanguageOptions, source: ModelSource) -> dict[str, str]:
    """What a resume may not change about the model."""
    lora = options.lora
    return {
        "the model": source.identity(),
        "the model's revision": source.revision or "none",
        "the model's config": source.config_identity,
        "--lora": f"rank {lora.rank}, alpha {lora.alpha or 2 * lora.rank:g}, on {lora.targets}" if lora.rank else "off",
    }


def blueprint(options: LanguageOptions, source: ModelSource, model: Model) -> dict[str, Any]:
    """What a checkpoint stores so that `restore` can build its model again."""
    return {
        "name": source.name,
        "base": None if needs_copy(options, source) else source.base or (source.name, source.revision),
        "revision": source.revision,
        "identity": source.identity(),
        "config": model.config.to_dict() | {"architectures": [type(model).__name__]},
        "generation": json.loads(model.generation_config.to_json_string()) if model.can_generate() else None,
        "tokenizer": stored_settings(options)["tokenizer"],
        "from_scratch": options.from_scratch,
        "lora": vars(options.lora),
        "token_rows": trained_rows(model),
        "seed": options.seed,
        "frozen_towers": bool(tower_weights(model)) and not source.towers,
        "towers": source.towers,
        "expert_adapters": source.expert_adapters,
        "unused_adapters": False,
    }


def needs_copy(options: LanguageOptions, source: ModelSource) -> bool:
    """Whether the starting weights are in no folder that transformers loads, so that the run keeps them itself."""
    if options.model_in_memory:  # checkpoints leave out the frozen weights
        return bool(options.lora.rank or options.optim.freeze or tower_weights(options.model))
    return source.checkpoint or bool(source.adapter_rank and options.task == "reward" and options.lora.rank)


def write_copy(source: ModelSource, tokenizer: Any, folder: Path) -> None:
    """Write base/ in the run's folder, unless a checkpoint already rests on the one that is there."""
    if not (folder / BASE).exists() or not any((folder / "checkpoints").glob(f"step-*/{MANIFEST}")):
        with torch.random.fork_rng(devices=[]):
            model = source.deferred() if source.deferred else source.load(None)
            export_model(model, tokenizer, folder / BASE, "float32", original=source.original())


def write_copy_from_memory(model: Model, tokenizer: Any, folder: Path) -> None:
    """The same for a model in memory, in its own data type. It is not needed until there is a checkpoint."""
    if not (folder / BASE).exists() or not any((folder / "checkpoints").glob(f"step-*/{MANIFEST}")):
        with torch.random.fork_rng(devices=[]):
            stock = memory_source(model, share=True).load(None)
        generation_config = stock.generation_config if stock.can_generate() else None
        contents = contents_of(stock, stock.dtype, type_of=own_type)
        write_folder(folder / BASE, replace(contents, generation_config=generation_config, tokenizer=tokenizer))
