"""Finds the model that a run starts from, and records it so that a resume or an export finds the same one again.

Usually that model is on the hub or in a folder. If it is not, the run keeps a copy of it in base/.
"""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypedDict

from transformers import PreTrainedModel

from treadle.checkpoint.blueprint import BASE, Blueprint
from treadle.checkpoint.marker import is_run
from treadle.checkpoint.restore import find_source
from treadle.errors import require
from treadle.model.backbone import tower_weights
from treadle.model.loading.in_memory import source_in_memory
from treadle.model.loading.source import ModelSource, find_model
from treadle.model.loading.vocabulary import trained_rows
from treadle.run.lifecycle import Run
from treadle.run.settings import stored_settings
from treadle.tasks.options import LanguageOptions


class Origin(TypedDict):
    """What a checkpoint pins about the starting model: the flags that have named it, and what they stood for."""

    asked: list[list[Any]]  # pairs of --model and --revision
    revision: str | None  # the commit on the hub
    checkpoint: str | None  # the path of the checkpoint, if the run started from one


def model_source(options: LanguageOptions, run: Run | None = None, *, towers: bool = False) -> ModelSource:
    """Return the model that `--model` names. With the same flags, a resume gets the model that the first start got."""
    source = _named_source(options, run, towers=towers)
    if options.task != "classify":
        source.require_decoder(f"--model {source.name}".strip())
    return source


def _named_source(options: LanguageOptions, run: Run | None, *, towers: bool) -> ModelSource:
    assert options.model is not None
    if options.model_in_memory:
        return _source_in_memory(options.model, options)
    revision = options.revision
    origin: Origin | None = run.pinned.get("origin") if run else None
    if run and run.stored_record and origin and _model_flags(options) in origin["asked"]:
        revision = origin["revision"]
        copy = run.folder.path / BASE
        if origin["checkpoint"] and copy.is_dir():
            # The run that the checkpoint belongs to may have gone on since, and deleted it.
            pinned_identity = run.stored_record["identity"]
            return replace(
                find_source(copy, towers=towers),
                name=origin["checkpoint"],
                config_identity=pinned_identity["the model's config"],
                identity=lambda: pinned_identity["the model"],
                checkpoint=True,
            )
    return find_source(options.model, revision=revision, weights=not options.from_scratch, towers=towers)


def _source_in_memory(model: PreTrainedModel, options: LanguageOptions) -> ModelSource:
    """Return the source of a model from Python. Refuse one that is partly frozen, if treadle would train all of it."""
    source = source_in_memory(model, share=bool(options.lora.rank))
    trainable = {name for name, weight in source.skeleton().named_parameters() if weight.requires_grad}
    frozen = sorted(name for name, weight in model.named_parameters() if name in trainable and not weight.requires_grad)
    is_partly_frozen = 0 < len(frozen) < len(trainable)
    require(
        not is_partly_frozen or options.lora.rank or options.optim.freeze,
        f"Some weights of the model in memory are frozen, such as {', '.join(frozen[:2])}, and treadle would train "
        "them. Name them in OptimOptions(freeze=[...]), or call model.requires_grad_(True).",
    )
    return source


def skeleton(options: LanguageOptions) -> PreTrainedModel:
    """Return the starting model without weights. The run's own copy goes first, since the original may be gone."""
    folder = Path(options.out or "").expanduser()
    if is_run(folder) and (folder / BASE).is_dir():
        return find_model(str(folder / BASE)).skeleton()
    return model_source(options).skeleton()


def pin(options: LanguageOptions, source: ModelSource, run: Run) -> Origin:
    """Return what each checkpoint stores, so that `model_source` finds this model again."""
    asked = list(run.pinned.get("origin", {}).get("asked", []))
    new_flags = [_model_flags(options), _model_flags(resolved(options, source))]
    asked += [flags for flags in new_flags if flags not in asked]
    return Origin(asked=asked, revision=source.revision, checkpoint=source.name if source.checkpoint else None)


def resolved(options: LanguageOptions, source: ModelSource) -> LanguageOptions:
    """Return the options with the exact checkpoint in place of a run's folder, and the commit in place of a branch."""
    model = source.name if source.checkpoint else options.model
    return replace(options, model=model, revision=source.revision)


def _model_flags(options: LanguageOptions) -> list[Any]:
    return [stored_settings(options)["model"], options.revision]


def identity(options: LanguageOptions, source: ModelSource) -> dict[str, str]:
    """Return the facts about the model that a resume may not change, under the names that a refusal gives them."""
    lora = options.lora
    adapter = "off"
    if lora.rank:
        adapter = f"rank {lora.rank}, alpha {lora.alpha_or_default:g}, on {lora.targets}"
    if lora.variant != "plain":
        adapter += f", as {lora.variant}"
    if lora.also_train:
        adapter += f", with all of {' and '.join(sorted(lora.whole_names))}"
    return {
        "the model": source.identity(),
        "the model's revision": source.revision or "none",
        "the model's config": source.config_identity,
        "--lora": adapter,
    }


def blueprint(options: LanguageOptions, source: ModelSource, model: PreTrainedModel) -> Blueprint:
    """Return what a checkpoint stores so that `restore` can build its model again."""
    base = None
    if not needs_copy(options, source):
        base = source.base or (source.name, source.revision)
    generation = None
    if model.can_generate():
        generation = json.loads(model.generation_config.to_json_string())
    return Blueprint(
        name=source.name,
        base=base,
        revision=source.revision,
        identity=source.identity(),
        config=model.config.to_dict() | {"architectures": [type(model).__name__]},
        generation=generation,
        tokenizer=stored_settings(options)["tokenizer"],
        from_scratch=options.from_scratch,
        lora=vars(options.lora),
        token_rows=trained_rows(model),
        seed=options.seed,
        frozen_towers=bool(tower_weights(model)) and not source.towers,
        towers=source.towers,
        expert_adapters=source.expert_adapters,
        literal_targets=source.literal_targets,
        unused_adapters=False,
        history=asdict(source.history) if source.history else None,
        rounds_merged_adapters=source.rounds_merged_adapters,
    )


def needs_copy(options: LanguageOptions, source: ModelSource) -> bool:
    """Return whether the run must keep the starting weights in base/, as no folder that transformers loads has them."""
    if options.model_in_memory:
        # Checkpoints leave out the frozen weights, and have all the others.
        return bool(options.lora.rank or options.optim.freeze or tower_weights(options.model))
    # A reward model or a classifier merges the adapter that it starts from, and trains a new one on top of the result.
    adapts_merged_adapter = source.adapter_rank and options.task in ("reward", "classify") and options.lora.rank
    return source.checkpoint or bool(adapts_merged_adapter)
