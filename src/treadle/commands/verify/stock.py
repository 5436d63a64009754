"""Loads a trial's models as transformers and peft do, with none of treadle's fast paths, for the plain loop."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from treadle.checkpoint.restore import find_source
from treadle.commands.verify.plain_loop import PlainLoop
from treadle.commands.verify.trial import Trial
from treadle.data.images.reader import ImageReader
from treadle.data.sample import Example
from treadle.model.experts.routing import watch_routers
from treadle.model.labels import Labels
from treadle.model.loading.copies import with_scalar_head
from treadle.model.loading.merged_updates import remember_updates
from treadle.model.loading.quantize import quantize
from treadle.model.loading.scalar_head import with_labels
from treadle.model.loading.source import ModelSource, find_model
from treadle.model.loading.vocabulary import vocabulary_size
from treadle.model.options import LoraOptions
from treadle.model.preparing.build import Storage, build_model
from treadle.model.quantized import dequantize
from treadle.report.run_log import console_log
from treadle.rollout.masks import MaskReplay
from treadle.rollout.rollout import Rollout
from treadle.run.inputs import Inputs, open_inputs
from treadle.tasks.label_set import labels_in_training_data
from treadle.tasks.options import LanguageOptions, is_reinforcement, replays_routing
from treadle.tasks.registry import DPO, GRPO, KTO, PPO, Classify, Distill, RewardModel


def stock_loop(
    trial: Trial, role: str, *, trained_weights: Mapping[str, Tensor] | None = None, dtype: torch.dtype = torch.float32
) -> PlainLoop:
    """Load the task's "policy", "critic", "reference" or "teacher" again, and return a plain loop over it.

    `trained_weights` replace the weights of the same names, and only they get gradients.
    """
    inputs = _open_quietly(trial.options)
    model = _build_stock_model(trial.options, role, inputs, dtype=dtype, is_trained=bool(trained_weights))
    _load_trained_weights(model, trained_weights or {})
    return _loop_over(trial, model, dtype=dtype, images=inputs.corpus.config.images)


def exported_loop(trial: Trial, folder: Path) -> PlainLoop:
    """Load a run's `model/` or `adapter/` as a user would, and return a plain loop over it."""
    inputs = _open_quietly(trial.options)
    if folder.name == "model":
        model = find_model(str(folder), towers=inputs.source.towers).load(torch.float32)
    else:
        model = _load_adapter(trial.options, folder, inputs)
    return _loop_over(trial, model, dtype=torch.float32, images=inputs.corpus.config.images)


def starting_model(options: LanguageOptions) -> ModelSource:
    """Return the model that the run starts from, with any embedding rows that its tokenizer and data add."""
    return _open_quietly(options).source


def examples_of(trial: Trial, policy: PlainLoop, rollouts: Sequence[Rollout]) -> list[Example]:
    """Return rollouts as the stock policy reads them, under their grammars."""
    return MaskReplay(policy.model, _open_quietly(trial.options).tokenizer).examples(rollouts)


def other_models(options: LanguageOptions) -> dict[str, str | None]:
    """Return the flag's value for each role, such as "teacher", whose model may differ from the policy."""
    if isinstance(options, DPO):
        return {"reference": options.dpo.reference}
    if isinstance(options, KTO):
        return {"reference": options.kto.reference}
    if isinstance(options, Distill):
        return {"teacher": options.distill.teacher}
    if isinstance(options, GRPO):
        return {"teacher": options.grpo.teacher}
    if isinstance(options, PPO):
        return {"critic": options.ppo.critic}
    return {}


def _open_quietly(options: LanguageOptions) -> Inputs:
    with console_log("error"):  # `verify` has described the data once already
        return open_inputs(options)


def _labels_of(options: LanguageOptions, inputs: Inputs) -> Labels | None:
    return labels_in_training_data(inputs.corpus) if isinstance(options, Classify) else None


def _build_stock_model(
    options: LanguageOptions, role: str, inputs: Inputs, *, dtype: torch.dtype, is_trained: bool
) -> PreTrainedModel:
    """Return the role's model as the run starts with it. Weights that the run quantises get the rounded values."""
    policy = inputs.source
    own_model = other_models(options).get(role)
    source = find_source(own_model, towers=policy.towers) if own_model else policy
    lora = options.lora
    if own_model and role != "critic":
        lora = LoraOptions()  # a reference or a teacher is never trained, so it has no adapter
    storage = Storage.of(source, dtype, frozen=bool(lora.rank), quantize=None)
    if options.quantize and (lora.rank or role in ("reference", "teacher")):
        storage = replace(storage, quantize=options.quantize)
    is_own_critic = role == "critic" and own_model is not None
    model = build_model(
        source,
        lora,
        seed=options.seed,
        scalar=isinstance(options, RewardModel | Classify) or is_own_critic,
        labels=_labels_of(options, inputs),
        storage=storage,
        frozen=not (lora.rank or is_trained),
    )
    dequantize(model)
    if replays_routing(options) and role in ("policy", "reference"):
        watch_routers(model)
    if role == "critic" and not own_model:
        model = with_scalar_head(model)
    return model


def _load_trained_weights(model: PreTrainedModel, weights: Mapping[str, Tensor]) -> None:
    """Copy the weights into the model in float32, and freeze all its others."""
    by_stock_name = {key.removeprefix("model."): weight for key, weight in weights.items()}
    for name, parameter in model.named_parameters():
        is_trained = name in by_stock_name
        parameter.requires_grad_(is_trained)
        if is_trained:
            parameter.data = by_stock_name[name].to(torch.float32, copy=True)


def _load_adapter(options: LanguageOptions, folder: Path, inputs: Inputs) -> PreTrainedModel:
    """Return the base model that the adapter's config names, with the adapter loaded into it by peft."""
    from peft import PeftConfig, PeftModel

    config = PeftConfig.from_pretrained(folder)
    source = find_model(config.base_model_name_or_path, revision=config.revision, towers=inputs.source.towers)
    base = source.load(torch.float32)
    adapter = find_source(folder)
    token_count = len(adapter.tokenizer())
    if token_count > vocabulary_size(base):  # `AutoPeftModelForCausalLM` grows the model like this.
        base.resize_token_embeddings(token_count, mean_resizing=False)
    if adapter.adapter_base_format:
        assert adapter.merged_updates
        remember_updates(base, adapter.merged_updates())
        base.requires_grad_(False)
        quantize(base, adapter.adapter_base_format)
    dequantize(base)
    labels = _labels_of(options, inputs)
    if labels:
        base = with_labels(base, labels, known=None)
    elif isinstance(options, RewardModel) and not source.scalar:
        base = with_scalar_head(base)
    return PeftModel.from_pretrained(base, folder, torch_device="cpu").get_base_model()


def _loop_over(trial: Trial, model: PreTrainedModel, *, dtype: torch.dtype, images: ImageReader | None) -> PlainLoop:
    options = trial.options
    temperature = options.rollout.temperature if is_reinforcement(options) else None
    shift = 0 if isinstance(options, RewardModel | Classify) else 1
    model = model.to(trial.device).eval()
    return PlainLoop(model=model, dtype=dtype, temperature=temperature, shift=shift, images=images)
