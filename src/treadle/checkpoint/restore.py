"""Rebuilds a model from a checkpoint, so that a run or one of its checkpoints can be exported or used as `--model`."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from treadle import notices
from treadle.checkpoint.folder import exported_step, is_run
from treadle.checkpoint.format import MANIFEST, Checkpoint
from treadle.checkpoint.store import Store
from treadle.errors import InputError, require
from treadle.model.backbone import POLICY, Model
from treadle.model.images.processor import give_images
from treadle.model.loading.deferred import defer, unfilled
from treadle.model.loading.hub import Repository
from treadle.model.loading.lora import keep_with_adapter
from treadle.model.loading.original import is_part_of
from treadle.model.loading.prepare import Storage, build_model, settle
from treadle.model.loading.source import ModelSource, find_model, listed
from treadle.model.loading.streaming import merged_view
from treadle.model.loading.tokenizer import load_tokenizer
from treadle.model.loading.vocabulary import TokenNeeds, tables_of
from treadle.model.options import LoraOptions
from treadle.model.shape import shape_of

TOKENIZER, BASE = "tokenizer", "base"  # in a run's folder


def find_source(
    model: str | Path | dict[str, Any],
    *,
    revision: str | None = None,
    weights: bool = True,
    base_revision: str | None = None,
    towers: bool = False,
) -> ModelSource:
    """As `find_model`, and also for a run's folder or a checkpoint."""
    if isinstance(model, dict):
        return find_model(model, weights=weights, towers=towers)
    path = Path(model).expanduser()
    if weights and (is_run(path) or (path / MANIFEST).exists()):
        return _source_of(find_checkpoint(path))
    return find_model(str(model), revision=revision, weights=weights, base_revision=base_revision, towers=towers)


def find_checkpoint(path: Path) -> Checkpoint:
    """A checkpoint, or the one that stands for a run: its newest intact one, unless it exported an earlier best."""
    if is_run(path):
        if step := exported_step(path):
            return find_checkpoint(Store(path).path(step))
        checkpoint, _ = Store(path).newest()
        if checkpoint is None:
            raise InputError(f"{path} has no checkpoint yet.")
        return checkpoint
    require((path / MANIFEST).exists(), f"{path} is neither a run's folder nor one of its checkpoints.")
    damage = Checkpoint(path).damage()
    require(damage is None, f"{path} is damaged: {damage}.")
    return Checkpoint(path)


def restore(checkpoint: Checkpoint, *, lazy: bool = False) -> Model:
    """The trained model on the CPU, with its adapters if it has any. Only frozen weights come from where it started.

    With `lazy`, its large weights are deferred, or stay in the files of the model that it started from.
    """
    stored, settings = _blueprint_of(checkpoint), checkpoint.record["settings"]
    saved = {key.removeprefix("model."): key for key in checkpoint.names("engine", "weights", POLICY)}
    lora, source = LoraOptions(**stored["lora"]), _bare(stored)
    scalar, frozen = source.scalar, lora.rank or settings["optim"]["freeze"] or stored["frozen_towers"] or not saved
    if frozen and not stored["from_scratch"]:
        name, revision = (stored["name"], stored["revision"]) if stored["base"] else base_of(checkpoint)
        source = find_source(name, revision=revision, base_revision=base_of(checkpoint)[1], towers=source.towers)
        require(
            not stored["base"] or source.identity() == stored["identity"],
            f"{checkpoint.path} holds only what trained, and the rest, in {stored['name']}, has changed since.",
        )
    elif not frozen:
        source = replace(source, deferred=partial(unfilled, source.load))
    storage = Storage(quantize=settings["quantize"] if lora.rank else None)
    model = build_model(
        as_first_built(source, stored), lora, seed=stored["seed"], scalar=scalar, storage=storage, lazy=True
    )
    own = model.state_dict(keep_vars=True)
    unknown = [name for name in saved if name not in own]
    if stored["unused_adapters"]:
        unknown = [name for name in unknown if "lora_" not in name]
    require(not unknown, f"{checkpoint.path} does not fit its model, which has no {', '.join(unknown[:3])}.")

    def read(name: str) -> Tensor:
        return checkpoint.read("engine", "weights", POLICY, saved[name])

    model.requires_grad_(False)
    large = {name for name in saved if name in own and lazy and not lora.rank and own[name].ndim > 1}
    wanted = {saved[name] for name in saved.keys() & own.keys() - large}
    small = (
        checkpoint.read("engine", "weights", POLICY, room_for=lambda outline: {key: outline[key] for key in wanted})
        if saved
        else {}
    )
    for name in saved.keys() & own.keys():
        if name in large:
            defer(own[name], partial(read, name))
        else:
            own[name].data = small[saved[name]]
        own[name].requires_grad_(isinstance(own[name], nn.Parameter))
    if not lazy:
        settle(model.parameters(), storage)
    if stored["generation"]:
        model.generation_config = type(model.generation_config).from_dict(stored["generation"])
    return model.eval()


def _bare(blueprint: dict[str, Any]) -> ModelSource:
    return find_model(blueprint["config"], weights=False, towers=blueprint["towers"])


def as_first_built(source: ModelSource, blueprint: dict[str, Any]) -> ModelSource:
    """The source, set to give the very parameters that the run has had since its first start."""
    config = _bare(blueprint).config
    source = replace(source, expert_adapters=blueprint["expert_adapters"])
    tokens = TokenNeeds(shape_of(config).vocabulary, new=tuple(blueprint["token_rows"]))
    if not (source.adapter_rank and blueprint["lora"]["rank"] and getattr(config, "tie_word_embeddings", False)):
        return replace(source, tokens=tokens)

    def load(dtype: torch.dtype | None) -> Model:
        """Tie the tables as the run's own config does, even where the adapter has its own copy of one."""
        model = source.load(dtype)
        table, head = model.get_input_embeddings(), model.get_output_embeddings()
        if head.weight is not table.weight:
            table.weight = head.weight = head.weight if head.weight.requires_grad else table.weight
            model.config.tie_word_embeddings = True
            keep_with_adapter(model, (f"{path}.weight" for path in tables_of(model)))
        return model

    return replace(source, tokens=tokens, load=load)


def original_of(checkpoint: Checkpoint) -> ModelSource | None:
    """The model folder that the run started from, for what an export takes from it beside the trained weights."""
    stored = _blueprint_of(checkpoint)
    name, revision = base_of(checkpoint)
    if stored["from_scratch"] or not name:
        return None
    try:
        original = find_model(name, revision=revision)
    except InputError:
        original = None
    if original and stored["base"]:
        same = original.config_identity == checkpoint.record["identity"]["the model's config"]
        # Its weights, which take long to check, are used only where it is more than the trained model.
        larger = is_part_of(find_model(stored["config"], weights=False).config, original)
        if not same or (larger and not stored["identity"].endswith(original.identity())):
            original = None
    if original is None:
        notices.warn(
            "original model",
            f"The starting model, {name}, is gone or has changed. The export has the trained language model and its "
            "tokenizer, but nothing else that came with them, such as a vision tower. To keep that, put it back.",
        )
    return original


def base_of(checkpoint: Checkpoint) -> tuple[str, str | None]:
    """The name and revision of the model that its adapter goes on."""
    name, revision = _blueprint_of(checkpoint)["base"] or (str(checkpoint.path.resolve().parent.parent / BASE), None)
    return name, revision


def tokenizer_of(checkpoint: Checkpoint) -> Any:
    beside = checkpoint.path.resolve().parent.parent / TOKENIZER
    stored = _blueprint_of(checkpoint)
    if beside.is_dir() or stored["tokenizer"]:
        tokenizer = load_tokenizer(str(beside) if beside.is_dir() else stored["tokenizer"], None)
    else:
        tokenizer = find_source(
            stored["name"], revision=stored["revision"], weights=not stored["from_scratch"]
        ).tokenizer()
    give_images(tokenizer, _bare(stored).config, _processor_of(checkpoint))
    return tokenizer


def _processor_of(checkpoint: Checkpoint) -> Repository | None:
    """Only a run that trained on images has one."""
    stored, beside = _blueprint_of(checkpoint), checkpoint.path.resolve().parent.parent / TOKENIZER
    if not stored["towers"]:
        return None
    return Repository(str(beside), None) if beside.is_dir() else Repository(*base_of(checkpoint))


def _blueprint_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """What `blueprint` in run/base_model.py stored."""
    require(
        "blueprint" in checkpoint.record,
        f"{checkpoint.path} is from treadle.fit, so only your own code can build its model. Use treadle.load_weights.",
    )
    return checkpoint.record["blueprint"]


def _source_of(checkpoint: Checkpoint) -> ModelSource:
    def deferred() -> Model:
        return merged_view(restore(checkpoint, lazy=True)).requires_grad_(True)

    def load(dtype: torch.dtype | None) -> Model:
        model = deferred()
        settle(model.parameters(), Storage())
        return model

    return replace(
        _bare(_blueprint_of(checkpoint)),
        name=str(checkpoint.path.resolve()),
        load=load,
        deferred=deferred,
        checkpoint=True,
        processor=_processor_of(checkpoint),
        identity=lambda: f"checkpoint {checkpoint.files()['state.json'][:16]}",
        tokenizer=lambda: tokenizer_of(checkpoint),
        original=lambda: original_of(checkpoint),
        stop_tokens=lambda: listed((_blueprint_of(checkpoint)["generation"] or {}).get("eos_token_id")),
    )
