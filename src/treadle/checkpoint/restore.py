"""Rebuilds a model from a checkpoint, so that a run or one of its checkpoints can be exported or used as `--model`."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from treadle.checkpoint.blueprint import (
    TOKENIZER,
    Blueprint,
    base_of,
    blueprint_of,
    run_folder_of,
    source_without_weights,
)
from treadle.checkpoint.format import MANIFEST, Checkpoint
from treadle.checkpoint.history import RESULT_FOLDERS, history_in, history_of
from treadle.checkpoint.marker import exported_step, is_run, read_marker
from treadle.checkpoint.original import original_of, with_unused_towers
from treadle.checkpoint.plain_source import as_plain_source
from treadle.checkpoint.store import Store
from treadle.checkpoint.sweep_record import is_sweep, winner_if_sweep
from treadle.errors import InputError, require
from treadle.model.backbone import POLICY
from treadle.model.images.processor import give_images
from treadle.model.loading.deferred import build_with_zeros, defer
from treadle.model.loading.hub import ADAPTER_CONFIG, Repository, read_json
from treadle.model.loading.in_memory import source_in_memory
from treadle.model.loading.lora import keep_with_adapter
from treadle.model.loading.merged_updates import UPDATES_FILE, Updates, updates_once_merged
from treadle.model.loading.source import ModelSource, as_token_list, find_model
from treadle.model.loading.tokenizer import add_tokens, load_tokenizer
from treadle.model.loading.vocabulary import TokenNeeds, tables_of
from treadle.model.options import LoraOptions
from treadle.model.preparing.build import Storage, build_model, materialize
from treadle.model.shape import shape_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_POLICY_WEIGHTS = ("engine", "weights", POLICY)  # the keys under which a checkpoint's state has the trained weights


def find_source(
    model: str | Path | dict[str, Any] | PreTrainedModel,
    *,
    revision: str | None = None,
    weights: bool = True,
    base_revision: str | None = None,
    towers: bool = False,
) -> ModelSource:
    """Find a model as `find_model` does, and also accept a run, a sweep, a checkpoint or a model in memory."""
    if isinstance(model, dict):
        return find_model(model, weights=weights, towers=towers)
    if not isinstance(model, str | PathLike):
        return source_in_memory(model)
    path = Path(model).expanduser()
    if is_sweep(path):
        return find_source(winner_if_sweep(path), weights=weights, base_revision=base_revision, towers=towers)
    if weights and (is_run(path) or (path / MANIFEST).exists()):
        return _source_of(find_checkpoint(path), towers=towers)
    if weights and _is_reward_models_adapter(path) and (checkpoint := checkpoint_behind(path)):
        return _source_of(checkpoint, towers=towers)  # Such an adapter cannot be loaded from its own files.
    source = find_model(str(model), revision=revision, weights=weights, base_revision=base_revision, towers=towers)
    return _with_what_is_known(source) if weights else source


def find_pinned_source(name: str, commits: dict[str, str], *, towers: bool = False) -> ModelSource:
    """Find a model at the hub commit that `commits` has for it. If it has none yet, record that commit there."""
    base_key = f"the base of {name}"  # If the model is an adapter, its base model has a commit of its own.
    source = find_source(name, revision=commits.get(name), base_revision=commits.get(base_key), towers=towers)
    if source.revision:
        commits[name] = source.revision
    if source.base:
        _, base_revision = source.base
        if base_revision:
            commits[base_key] = base_revision
    return source


def _is_reward_models_adapter(folder: Path) -> bool:
    config = folder / ADAPTER_CONFIG
    return config.is_file() and read_json(config).get("task_type") == "SEQ_CLS"


def _with_what_is_known(source: ModelSource) -> ModelSource:
    """Return the source with what its model card and its run tell, if it lacks treadle.json or qlora.tensors."""
    repository = Repository(source.name, source.revision)
    if source.history is None:
        source = replace(source, history=history_in(repository))
    is_merged_qlora = source.history and source.history.quantize and source.adapter_rank is None
    if is_merged_qlora and repository.commit is None and not repository.file(UPDATES_FILE):
        return replace(source, merged_updates=partial(_updates_in_run_of, Path(source.name)))
    return source


def _updates_in_run_of(folder: Path) -> Updates:
    """Return the LoRA updates in a run's model/, from its checkpoint. Return none if that cannot be rebuilt."""
    try:
        checkpoint = checkpoint_behind(folder)
        return updates_once_merged(restore(checkpoint, lazy=True)) if checkpoint else {}
    except InputError:
        return {}


def checkpoint_behind(path: Path) -> Checkpoint | None:
    """Return the checkpoint of a run, a checkpoint's folder, or a finished run's model/ or adapter/, or else None.

    A sweep stands for its winner's run.
    """
    path = winner_if_sweep(path)
    if is_run(path) or (path / MANIFEST).exists():
        return find_checkpoint(path)
    folder = path.resolve()
    if folder.name not in RESULT_FOLDERS:
        return None
    run = winner_if_sweep(folder.parent)
    if is_run(run) and read_marker(run)["finished"] is not None:
        return find_checkpoint(run)
    return None


def find_checkpoint(path: Path) -> Checkpoint:
    """Return the checkpoint at `path`, or the one that stands for the run at `path`.

    That is the run's newest intact checkpoint, unless the run exported an earlier one as its best.
    """
    if is_run(path):
        store = Store(path)
        step = exported_step(path)
        if step:
            return find_checkpoint(store.path(step))
        newest, _ = store.newest()
        if newest is None:
            raise InputError(f"{path} has no checkpoint yet.")
        return newest
    require((path / MANIFEST).exists(), f"{path} is neither a run's folder nor one of its checkpoints.")
    checkpoint = Checkpoint(path)
    damage = checkpoint.damage()
    require(damage is None, f"{path} is damaged: {damage}.")
    return checkpoint


def restore(checkpoint: Checkpoint, *, lazy: bool = False) -> PreTrainedModel:
    """Return the trained model on the CPU, with its adapters if it has any.

    Only the frozen weights come from the model that the run started from. With `lazy`, large weights are not read until
    they are needed, and stay in the checkpoint or in the files of the starting model.
    """
    blueprint = blueprint_of(checkpoint)
    settings = checkpoint.record["settings"]
    saved_keys = {key.removeprefix("model."): key for key in checkpoint.names(*_POLICY_WEIGHTS)}
    lora = LoraOptions(**blueprint["lora"])
    source = source_without_weights(blueprint)
    scalar = source.scalar
    labels = source.labels

    has_frozen_weights = lora.rank or settings["optim"]["freeze"] or blueprint["frozen_towers"] or not saved_keys
    if not has_frozen_weights:
        source = replace(source, deferred=partial(build_with_zeros, source.load))
    elif not blueprint["from_scratch"]:
        source = starting_source(checkpoint)
    quantize = None
    if lora.rank:
        quantize = settings["quantize"]
    storage = Storage(quantize=quantize)
    source = as_first_built(source, blueprint)
    model = build_model(source, lora, seed=blueprint["seed"], scalar=scalar, labels=labels, storage=storage, lazy=True)

    _load_trained_weights(model, checkpoint, saved_keys, defer_matrices=lazy and not lora.rank)
    if not lazy:
        materialize(model.parameters(), storage)
    if blueprint["generation"]:
        model.generation_config = type(model.generation_config).from_dict(blueprint["generation"])
    return model.eval()


def starting_source(checkpoint: Checkpoint) -> ModelSource:
    """Return the model that the run started from, or the run's copy of it. Refuse a model that has changed since."""
    blueprint = blueprint_of(checkpoint)
    towers = blueprint["towers"]
    base_name, base_revision = base_of(checkpoint)
    if not blueprint["base"]:
        return find_source(base_name, revision=base_revision, base_revision=base_revision, towers=towers)
    source = find_source(blueprint["name"], revision=blueprint["revision"], base_revision=base_revision, towers=towers)
    require(
        source.identity() == blueprint["identity"],
        f"{checkpoint.path} holds only what trained, and the rest, in {blueprint['name']}, has changed since.",
    )
    return source


def _load_trained_weights(
    model: PreTrainedModel, checkpoint: Checkpoint, saved_keys: dict[str, str], *, defer_matrices: bool
) -> None:
    """Put the checkpoint's weights into the model, and freeze all of its other weights.

    `saved_keys` maps a weight's name in the model to its key in the checkpoint. With `defer_matrices`, a weight of more
    than one dimension is not read until it is needed.
    """
    weights = model.state_dict(keep_vars=True)
    unknown = [name for name in saved_keys if name not in weights]
    if blueprint_of(checkpoint)["unused_adapters"]:
        unknown = [name for name in unknown if "lora_" not in name]
    require(not unknown, f"{checkpoint.path} does not fit its model, which has no {', '.join(unknown[:3])}.")

    model.requires_grad_(False)
    trained = saved_keys.keys() & weights.keys()
    deferred: set[str] = set()
    if defer_matrices:
        deferred = {name for name in trained if weights[name].ndim > 1}
    keys_to_read = {saved_keys[name] for name in trained - deferred}

    def without_deferred(outline: dict[str, Tensor]) -> dict[str, Tensor]:
        return {key: outline[key] for key in keys_to_read}

    loaded: dict[str, Tensor] = {}
    if saved_keys:
        loaded = checkpoint.read(*_POLICY_WEIGHTS, load_targets=without_deferred)
    for name in trained:
        weight = weights[name]
        key = saved_keys[name]
        if name in deferred:
            defer(weight, partial(checkpoint.read, *_POLICY_WEIGHTS, key))
        else:
            weight.data = loaded[key]
        weight.requires_grad_(isinstance(weight, nn.Parameter))


def as_first_built(source: ModelSource, blueprint: Blueprint) -> ModelSource:
    """Return the source, set up to build exactly the parameters that the run has had since its first start."""
    config = source_without_weights(blueprint).config
    tokens = TokenNeeds(shape_of(config).vocabulary, new=tuple(blueprint["token_rows"]))
    source = replace(
        source,
        expert_adapters=blueprint["expert_adapters"],
        literal_targets=blueprint["literal_targets"],
        rounds_merged_adapters=blueprint["rounds_merged_adapters"],
        tokens=tokens,
    )
    continues_adapter = source.adapter_rank and blueprint["lora"]["rank"] and not source.scalar
    if continues_adapter and getattr(config, "tie_word_embeddings", False):
        return replace(source, load=partial(_load_with_tied_embeddings, source))
    return source


def _load_with_tied_embeddings(source: ModelSource, dtype: torch.dtype | None) -> PreTrainedModel:
    """Load a model and tie its embeddings as the run's config does, even if the adapter has its own copy of a table."""
    model = source.load(dtype)
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    if head.weight is embedding.weight:
        return model
    shared = embedding.weight
    if head.weight.requires_grad:
        shared = head.weight
    embedding.weight = shared
    head.weight = shared
    model.config.tie_word_embeddings = True
    keep_with_adapter(model, (f"{path}.weight" for path in tables_of(model)))
    return model


def tokenizer_of(checkpoint: Checkpoint) -> PreTrainedTokenizerBase:
    """Return the run's tokenizer: the copy in its folder, or else the one that it named, or else its model's."""
    saved_copy = run_folder_of(checkpoint) / TOKENIZER
    blueprint = blueprint_of(checkpoint)
    if saved_copy.is_dir():
        tokenizer = load_tokenizer(str(saved_copy), None)
    elif blueprint["tokenizer"]:
        tokenizer = load_tokenizer(blueprint["tokenizer"], None)
    else:
        source = find_source(blueprint["name"], revision=blueprint["revision"], weights=not blueprint["from_scratch"])
        tokenizer = source.tokenizer()
    new_tokens = checkpoint.record["settings"].get("new_tokens")
    if new_tokens and not saved_copy.is_dir():
        add_tokens(tokenizer, new_tokens)
    config = source_without_weights(blueprint).config
    give_images(tokenizer, config, _processor_of(checkpoint))
    return tokenizer


def _processor_of(checkpoint: Checkpoint) -> Repository | None:
    """Return where the run's image processor is. Only a run that trained on images has one."""
    if not blueprint_of(checkpoint)["towers"]:
        return None
    saved_copy = run_folder_of(checkpoint) / TOKENIZER
    if saved_copy.is_dir():
        return Repository(str(saved_copy), None)
    name, revision = base_of(checkpoint)
    return Repository(name, revision)


def _source_of(checkpoint: Checkpoint, *, towers: bool) -> ModelSource:
    """Return the checkpoint as a model to start from, with any adapters merged into its weights."""
    blueprint = blueprint_of(checkpoint)

    def identity() -> str:
        checksum = checkpoint.files()["state.json"]
        return f"checkpoint {checksum[:16]}"

    def stop_tokens() -> list[int]:
        generation = blueprint["generation"] or {}
        return as_token_list(generation.get("eos_token_id"))

    source = replace(
        as_plain_source(source_without_weights(blueprint), partial(restore, checkpoint, lazy=True)),
        name=str(checkpoint.path.resolve()),
        history=history_of(checkpoint),
        checkpoint=True,
        processor=_processor_of(checkpoint),
        identity=identity,
        tokenizer=partial(tokenizer_of, checkpoint),
        original=partial(original_of, checkpoint),
        stop_tokens=stop_tokens,
    )
    if source.towers or source.scalar or blueprint["from_scratch"]:
        return source
    return with_unused_towers(source, checkpoint, towers=towers)
