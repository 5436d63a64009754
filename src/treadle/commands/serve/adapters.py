"""Reads the adapters of `--adapters`, and refuses any that cannot be served exactly beside the base model."""

from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from treadle.checkpoint.blueprint import base_of, blueprint_of
from treadle.checkpoint.restore import find_checkpoint, find_source, restore
from treadle.errors import InputError, require
from treadle.inference.sampling.runners.adapters import Adapter
from treadle.inference.stops import configured_stop_tokens
from treadle.model.backbone import body_of
from treadle.model.loading.adapter import changes_base
from treadle.model.loading.deferred import value_of
from treadle.model.loading.lora import ADAPTER_NAME, lora_layers
from treadle.model.loading.merged_updates import update_of
from treadle.model.loading.source import ModelSource
from treadle.model.loading.trained import load_trained
from treadle.model.weights.adapter import why_servers_cannot_apply
from treadle.model.weights.merge import base_view, merged_view

_SERVE_ALONE = "Serve it alone, as --model."


@dataclass(frozen=True, kw_only=True)
class LoadedAdapter:
    """An adapter's weights, and how its chats are written and ended, which may differ from the base model's way."""

    weights: Adapter
    tokenizer: PreTrainedTokenizerBase
    end_tokens: list[int]  # the EOS tokens of its generation config


def load_adapter(name: str, path: str | Path, base: ModelSource) -> LoadedAdapter:
    """Read the adapter at `path`, which is a hub id or the folder of a run, a checkpoint or an adapter."""
    try:
        return _load(path, base)
    except InputError as error:
        raise InputError(f"--adapters cannot serve {name} ({path}). {error}") from None


def _load(path: str | Path, base: ModelSource) -> LoadedAdapter:
    source = find_source(path)
    source.require_decoder("It")
    require(not source.scalar, "It is a reward model, which predicts no tokens.")
    model, trained_on = _adapted_model(source)
    tokenizer = source.tokenizer()
    require(
        tokenizer.get_vocab() == base.tokenizer().get_vocab(),
        f"Its tokenizer has other tokens than that of --model. {_SERVE_ALONE}",
    )
    reason = why_servers_cannot_apply(model)
    require(not reason, f"It cannot share the weights of --model, because {reason}. {_SERVE_ALONE}")
    settings = model.peft_config[ADAPTER_NAME].to_dict()
    require(not changes_base(settings), f"Its init_lora_weights changes the base model's weights. {_SERVE_ALONE}")
    require(not settings["lora_bias"], f"It adds a bias to its layers (lora_bias). {_SERVE_ALONE}")
    require(
        trained_on == (base.name, base.revision) or _has_weights_of(model, base),
        f"It was trained on {trained_on[0]}, whose weights are not those of --model. Pass that model as --model.",
    )
    return LoadedAdapter(weights=_updates(model), tokenizer=tokenizer, end_tokens=configured_stop_tokens(model))


def _adapted_model(source: ModelSource) -> tuple[PreTrainedModel, tuple[str, str | None]]:
    """Return the model with its adapter unmerged, and the name and revision of its base, which stays in its files."""
    advice = "It holds no LoRA adapter. Name a run with --lora.rank, one of its checkpoints, or its adapter/."
    if source.checkpoint:
        checkpoint = find_checkpoint(Path(source.name))
        require(blueprint_of(checkpoint)["lora"]["rank"], advice)
        return restore(checkpoint, lazy=True), base_of(checkpoint)
    if source.base is None:
        raise InputError(advice)
    return load_trained(source, None), source.base


def _has_weights_of(adapted: PreTrainedModel, base: ModelSource) -> bool:
    """Return whether the adapter's base is `base` under another name, as a copy or a run's model/ may be."""
    ours = _language_tensors(base_view(adapted))
    theirs = _language_tensors(merged_view(load_trained(base, None, deferred=True)))
    if ours.keys() != theirs.keys():
        return False
    return all(torch.equal(value_of(ours[key]).float(), value_of(theirs[key]).float()) for key in ours)


def _language_tensors(model: PreTrainedModel) -> dict[str, Tensor]:
    """Return the weights and buffers of the language model, under names that no vision tower changes."""
    body = body_of(model)
    head = model.get_output_embeddings()
    return dict(chain(body.named_parameters(), body.named_buffers(), head.named_parameters(prefix="head")))


def _updates(model: PreTrainedModel) -> Adapter:
    paths_in_body = {layer: path for path, layer in lora_layers(body_of(model)).items()}
    body = {}
    head = None
    for path, layer in lora_layers(model).items():
        is_linear = type(layer).__name__ == "Linear"  # This is peft's class, which also serves GPT-2's Conv1D.
        require(is_linear, f"It adapts {path}, which is not a linear layer. {_SERVE_ALONE}")
        update = update_of(layer)
        is_finite = update.down.isfinite().all() and update.up.isfinite().all()
        require(is_finite, f"Its weights are not finite in {path}. Name a checkpoint from before its run diverged.")
        if layer is model.get_output_embeddings():
            head = update
        else:
            require(layer in paths_in_body, f"It adapts {path}, which is outside the language model. {_SERVE_ALONE}")
            body[paths_in_body[layer]] = update
    return Adapter(body, head)
