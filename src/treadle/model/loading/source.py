"""Resolves `--model` to a `ModelSource`, and checks all that can be checked before any weight is loaded."""

import copy
import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
)

from treadle import notices
from treadle.data.images.reader import FILES as PROCESSOR_FILES
from treadle.errors import InputError, require
from treadle.internals.torch import persistent_buffer_slots
from treadle.internals.transformers import PATH_KEY, initialize
from treadle.model.backbone import Model
from treadle.model.loading.adapter import changes_base, check_adapter, load_adapter
from treadle.model.loading.from_scratch import deferred_random
from treadle.model.loading.hub import ADAPTER_CONFIG, Repository, locate, read_json, refusing
from treadle.model.loading.quantize import adopt_stored, prepare_config, stored_method
from treadle.model.loading.stacks import deferring_stacks
from treadle.model.loading.tokenizer import keeps_vocabulary, load_tokenizer, no_tokenizer
from treadle.model.loading.vocabulary import TokenNeeds
from treadle.model.shape import shape_of

_RANDOM = "random weights"
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin")


@dataclass(frozen=True)
class ModelSource:
    """A model that is not loaded yet: its config, its identity, and how to load its weights and tokenizer."""

    name: str  # a hub id or an absolute path; empty for a config given in place
    revision: str | None  # the hub commit
    config: Any
    config_identity: str  # of the config as it was written, so that no new default in transformers changes it
    load: Callable[[torch.dtype | None], Model]  # with None, in the stored type, so that the weights stay on the disk
    identity: Callable[[], str]  # the same for the same weights, wherever they are kept
    tokenizer: Callable[[], Any]
    adapter_rank: int | None = None  # where it is a LoRA adapter on another model
    base: tuple[str, str | None] | None = None  # that other model's name and revision
    checkpoint: bool = False  # whether it is one of treadle's
    tokens: TokenNeeds = field(default_factory=TokenNeeds)
    deferred: Callable[[], Model] | None = None  # where `load(None)` would hold every weight: with none in memory
    towers: bool = False  # whether it is loaded whole, for images; otherwise any tower that it must have is frozen
    processor: Repository | None = None  # where its image processor would be
    expert_adapters: bool = True  # whether default LoRA adapts every expert; a stored run keeps what it began with
    # The model folder that its weights first came from, whose other contents an export keeps.
    original: Callable[[], "ModelSource | None"] = lambda: None
    stop_tokens: Callable[[], list[int]] = list  # those of its generation config

    @property
    def context(self) -> int | None:
        return shape_of(self.config).context

    @property
    def scalar(self) -> bool:
        return _is_scalar(self.config)

    def skeleton(self) -> Model:
        """The model on the meta device, with no weights."""
        with torch.device("meta"), refusing("The model cannot be built from its config"):
            return _random(self.config, self.towers, None)


def find_model(
    model: str | dict[str, Any],
    *,
    revision: str | None = None,
    weights: bool = True,
    base_revision: str | None = None,
    towers: bool = False,
) -> ModelSource:
    """Resolve a hub id, or a model's or adapter's folder. Without `weights`, also a config, as a file or a dict.

    `base_revision` pins the base model of an adapter. With `towers`, a multimodal model is loaded whole.
    """
    if isinstance(model, dict) or Path(model).expanduser().is_file():
        require(not weights, "--model is a config with no weights. Pass --from_scratch true, or name a model's folder.")
        settings = model if isinstance(model, dict) else read_json(Path(model).expanduser())
        config = _config_from(settings)
        tokenizer = partial(no_tokenizer, "A config alone")
        random = partial(_random, config, towers)
        return ModelSource(
            "", None, config, _config_digest(settings), random, lambda: _RANDOM, tokenizer, towers=towers
        )
    repository, file = locate(model, revision)
    name, revision, local = repository.name, repository.commit, repository.commit is None
    identity = partial(_digest, file.parent) if local else lambda: name
    require(
        not (weights and local) or any(any(file.parent.glob(pattern)) for pattern in _WEIGHTS),
        f"--model {model} has no weights. Pass --from_scratch true to start from random ones.",
    )
    settings = read_json(file)
    if file.name == ADAPTER_CONFIG:
        require(weights, f"--model {model} is an adapter, so it cannot go with --from_scratch true.")
        return _adapter(repository, settings, identity, base_revision, towers)
    with refusing(f"The config of --model {model} cannot be read"):
        config = _checked(AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False))
    tokenizer = partial(load_tokenizer, name, revision)
    random = partial(_random, config, towers)
    source = ModelSource(
        name, revision, config, _config_digest(settings), random, lambda: _RANDOM, tokenizer, towers=towers
    )
    source = replace(source, processor=repository)
    if not weights:
        return source
    prepare_config(copy.deepcopy(config), str(model))
    source = replace(source, load=partial(_pretrained, name, revision, config, towers), identity=identity)
    source = replace(source, deferred=deferring_stacks()(partial(source.load, None)))
    source = replace(source, stop_tokens=partial(_stop_tokens, repository, config))
    return replace(source, original=lambda: source)


def with_tokenizer(source: ModelSource, name: Any, *, from_scratch: bool) -> tuple[ModelSource, Any]:
    """The tokenizer to use, which is the model's own unless `name` is given, and the source made to fit it."""
    if name is None:
        return source, source.tokenizer()
    if isinstance(name, str):
        tokenizer = load_tokenizer(name, None)
    else:
        kind = type(name).__name__
        require(
            hasattr(name, "apply_chat_template") and hasattr(name, "get_vocab"),
            f"A {kind} is no transformers tokenizer.",
        )
        tokenizer, name = copy.deepcopy(name), f"<{kind} from Python>"
    if not from_scratch:
        _check_vocabulary(source, tokenizer, name)
    return fitted_to(source, tokenizer, from_scratch=from_scratch), tokenizer


def fitted_to(source: ModelSource, tokenizer: Any, *, from_scratch: bool) -> ModelSource:
    """Random weights take their vocabulary from the tokenizer. Trained ones gain rows for the tokens that they lack."""
    config = copy.deepcopy(source.config)
    if from_scratch:
        special = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
        config.get_text_config().update({"vocab_size": len(tokenizer), **special})
        load = partial(_random, config, source.towers)
        return replace(source, config=config, load=load, deferred=partial(deferred_random, partial(load, None)))
    config.get_text_config().vocab_size = max(shape_of(config).vocabulary, len(tokenizer))
    return replace(source, config=config, tokens=replace(source.tokens, vocabulary=len(tokenizer)))


def own_tokenizer(source: ModelSource) -> Any:
    """The model's tokenizer, or None where it has none."""
    try:
        return source.tokenizer()
    except InputError:
        return None


def _check_vocabulary(source: ModelSource, tokenizer: Any, name: str) -> None:
    """A tokenizer may add tokens to the model's own. One that numbers text in another way makes the weights useless."""
    own, size = own_tokenizer(source), shape_of(source.config).vocabulary
    if own is not None and keeps_vocabulary(tokenizer, own):
        return
    advice = f"To take only its chat template and end token, pass --data.template {name} instead."
    require(
        len(tokenizer) <= size,
        f"--tokenizer {name} has {len(tokenizer)} tokens, and the model only {size}. {advice if own else ''}".strip(),
    )
    if own is not None:
        notices.warn(
            "other vocabulary", f"--tokenizer {name} gives text other ids than the model was trained on. {advice}"
        )


def listed(ids: int | Sequence[int] | None) -> list[int]:
    """An `eos_token_id`, in whichever form a config has it."""
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


def _stop_tokens(repository: Repository, config: Any) -> list[int]:
    file = repository.file("generation_config.json")
    return listed((read_json(file) if file else config.get_text_config().to_dict()).get("eos_token_id"))


def _config_digest(settings: dict[str, Any]) -> str:
    kept = {key: value for key, value in settings.items() if key not in ("transformers_version", PATH_KEY)}
    return hashlib.sha256(json.dumps(kept, sort_keys=True, default=str).encode()).hexdigest()[:16]


def _config_from(settings: dict[str, Any]) -> Any:
    require(
        settings.get("model_type") in CONFIG_MAPPING, "A config given as --model needs a model_type, such as llama."
    )
    with refusing("The config given as --model is not valid"):
        return _checked(CONFIG_MAPPING[settings["model_type"]].from_dict(copy.deepcopy(settings)))


def _checked(config: Any) -> Any:
    known = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    causal = known and not config.is_encoder_decoder
    require(
        causal and not any("MaskedLM" in name for name in config.architectures or ()),
        f"--model is a {config.model_type}, which is not a causal language model. treadle.fit trains any other model.",
    )
    return config


def _is_scalar(config: Any) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def _auto_class(config: Any, towers: bool) -> Any:
    """Of a multimodal checkpoint, transformers loads only the language model where it has a class for that."""
    if _is_scalar(config):
        return AutoModelForSequenceClassification
    whole = towers or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
    return AutoModelForImageTextToText if whole else AutoModelForCausalLM


def _attention(config: Any) -> dict[str, str]:
    # The stock default, SDPA, leaves out a cap on the scores without a word.
    return {"attn_implementation": "eager"} if shape_of(config).attention_cap else {}


def _pretrained(name: str, revision: str | None, config: Any, towers: bool, dtype: torch.dtype | None) -> Model:
    config = copy.deepcopy(config)
    config.dtype = None  # the weights themselves know their type better
    quantized = stored_method(config)
    prepare_config(config, name)
    with refusing(f"The weights of --model {name} cannot be loaded"):
        model, info = _auto_class(config, towers).from_pretrained(
            name,
            revision=revision,
            config=config,
            dtype=dtype or "auto",
            trust_remote_code=False,
            use_kernels=False,  # or it fetches kernels that the probe never saw, and swaps them at each change of mode
            output_loading_info=True,
            device_map=quantized and "cpu",
            **_attention(config),
        )
    missing = sorted(info["missing_keys"])
    require(not missing, f"--model {name} lacks {len(missing)} weights, such as {', '.join(missing[:3])}.")
    if quantized:
        adopt_stored(model)
    if dtype is None:
        _widen_constants(model)
    return model


def _widen_constants(model: Model) -> None:
    """Work out again in float32 the buffers that were rounded to the stored type, such as Gemma's embedding scale."""
    with torch.device("meta"):
        bare = type(model)(copy.deepcopy(model.config))
    for path, module in model.named_modules():
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.is_floating_point() and buffer.dtype != torch.float32:
                setattr(module, name, buffer.float())
                if name not in persistent_buffer_slots(module):
                    setattr(bare.get_submodule(path), name, getattr(module, name))
                    initialize(bare, bare.get_submodule(path))


def _random(config: Any, towers: bool, dtype: torch.dtype | None) -> Model:
    return _auto_class(config, towers).from_config(
        copy.deepcopy(config), dtype=dtype or torch.float32, **_attention(config)
    )


def _adapter(
    repository: Repository,
    settings: dict[str, Any],
    identity: Callable[[], str],
    base_revision: str | None,
    towers: bool,
) -> ModelSource:
    name, revision = repository.name, repository.commit
    check_adapter(name, settings)
    base_name, base_revision = settings["base_model_name_or_path"], base_revision or settings.get("revision")
    _, base_config = locate(base_name, base_revision, f"The adapter {name} needs its base model, but")
    require(
        base_config.name != ADAPTER_CONFIG,
        f"The base model of the adapter {name}, {base_name}, has an {ADAPTER_CONFIG} itself. It must be a whole model.",
    )
    base = find_model(base_name, revision=base_revision, towers=towers)

    def load(dtype: torch.dtype | None) -> Model:
        model = base.load(torch.float32 if changes_base(settings) else dtype)
        load_adapter(model, repository)
        return model

    def tokenizer() -> Any:
        found = load_tokenizer(name, revision) if repository.file("tokenizer_config.json") else base.tokenizer()
        template = repository.file("chat_template.jinja")  # it may be all that the adapter has of a tokenizer
        if template and not isinstance(found.chat_template, dict):
            found.chat_template = template.read_text(encoding="utf-8")
        return found

    def both() -> str:
        return f"{identity()} on {base.identity()}"

    own: dict[str, Any] = {"adapter_rank": settings.get("r"), "base": (base.name, base.revision)}
    if any(map(repository.file, PROCESSOR_FILES)):  # it was trained on images, and so on the whole model
        base, own["processor"] = find_model(base_name, revision=base_revision, towers=True), repository
    return replace(
        base, name=name, revision=revision, load=load, deferred=None, identity=both, tokenizer=tokenizer, **own
    )


def _digest(folder: Path) -> str:
    total = hashlib.sha256()
    for file in sorted(file for pattern in _WEIGHTS for file in folder.glob(pattern)):
        with file.open("rb") as stream:
            total.update(hashlib.file_digest(stream, "sha256").digest())
    return f"weights {total.hexdigest()[:16]}"
