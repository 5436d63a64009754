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
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from treadle.data.images.reader import PROCESSOR_FILES
from treadle.errors import require
from treadle.internals.transformers import PATH_KEY
from treadle.model.backbone import padding_position
from treadle.model.labels import Labels, labels_in
from treadle.model.loading.adapter import changes_base, check_adapter, load_adapter
from treadle.model.loading.history import History, read_history
from treadle.model.loading.hub import (
    ADAPTER_CONFIG,
    CLASSIFIER_CONFIG,
    GENERATION_CONFIG,
    TOKENIZER_CONFIG,
    Repository,
    as_input_error,
    locate,
    read_json,
)
from treadle.model.loading.merged_updates import Updates, read_updates
from treadle.model.loading.quantize import require_trainable_method
from treadle.model.loading.scalar_head import with_labels
from treadle.model.loading.stacks import deferring_stacks
from treadle.model.loading.stock import build_random, describes_encoder, describes_scalar_head, load_pretrained
from treadle.model.loading.tokenizer import load_tokenizer, refuse_missing_tokenizer
from treadle.model.loading.vocabulary import TokenNeeds
from treadle.model.options import Quantization
from treadle.model.shape import shape_of

_WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin")
_FROM_SCRATCH_ADVICE = "To train from random weights, give a task such as `treadle pretrain` --from_scratch true."


@dataclass(frozen=True, kw_only=True)
class ModelSource:
    """A model that is not loaded yet: its config, its identity, and how to load its weights and its tokenizer."""

    name: str  # a hub id or an absolute path; empty for a config that was given alone
    revision: str | None  # the commit on the hub
    config: PreTrainedConfig
    # This is a checksum of the config as it was written, so that no new default in transformers changes it.
    config_identity: str
    # This loads the model in a type. With None the type is the stored one, so that the weights stay memory-mapped.
    # To get a model that treadle has trained exactly as it was trained, call `load_trained` instead.
    load: Callable[[torch.dtype | None], PreTrainedModel]
    identity: Callable[[], str]  # returns the same text for the same weights, wherever they are kept
    tokenizer: Callable[[], PreTrainedTokenizerBase]
    adapter_rank: int | None = None  # the rank, if this is a LoRA adapter on another model
    base: tuple[str, str | None] | None = None  # the name and revision of that other model
    checkpoint: bool = False  # whether this is a checkpoint of a treadle run
    tokens: TokenNeeds = field(default_factory=TokenNeeds)
    # This loads the model with deferred weights. It is given where `load(None)` would bring weights into memory.
    deferred: Callable[[], PreTrainedModel] | None = None
    # With this, a multimodal model is loaded whole, for images. Without it, any tower that it must have is frozen.
    towers: bool = False
    processor: Repository | None = None  # where the model's image processor is, if it has one
    expert_adapters: bool = True  # whether default LoRA adapts every expert; a stored run keeps what it began with
    literal_targets: bool = False  # whether --lora.targets goes to peft unchecked; a stored run keeps its adapters
    # This returns the model folder that the weights first came from, whose other contents an export keeps.
    original: Callable[[], "ModelSource | None"] = lambda: None
    stop_tokens: Callable[[], list[int]] = list  # returns the EOS tokens of the model's generation config
    history: History | None = None  # how treadle has trained this model, if it has
    # This returns the LoRA updates in the weights of a model from QLoRA. Without it, `load` tells the layers itself.
    merged_updates: Callable[[], Updates] | None = None
    # With this, merged adapters are quantised and rounded like any other weights, as a stored run may have done.
    rounds_merged_adapters: bool = False

    @property
    def holds_lora(self) -> bool:
        """Whether this model has a LoRA adapter, merged or not, that loading it in 16 bits must not round away."""
        if self.rounds_merged_adapters:
            return False
        return self.adapter_rank is not None or bool(self.history and self.history.lora)

    @property
    def adapter_base_format(self) -> Quantization | None:
        """The format to which the base model must be quantised, if this is an adapter that QLoRA has trained."""
        if self.adapter_rank is None or self.history is None or self.rounds_merged_adapters:
            return None
        return self.history.quantize

    @property
    def context(self) -> int | None:
        """The most tokens that the model takes, if its config says so."""
        positions = shape_of(self.config).context
        padding = padding_position(self.skeleton()) if self.encoder else None
        if positions is None or padding is None:
            return positions
        return positions - padding - 1

    @property
    def scalar(self) -> bool:
        """Whether this model has a scalar head already, as a reward model or a classifier has."""
        return describes_scalar_head(self.config)

    @property
    def labels(self) -> Labels | None:
        """The labels of this model, if it is a classifier already."""
        return labels_in(self.config) if self.scalar else None

    @property
    def encoder(self) -> bool:
        """Whether this model is of BERT's kind, with or without a classifier's head."""
        return describes_encoder(self.config)

    def require_decoder(self, subject: str) -> None:
        """Refuse an encoder or a classifier. `subject` names the model in the message, as in "--model gpt2"."""
        require(not self.labels, f"{subject} is a classifier. Use it with `treadle predict` or `treadle classify`.")
        require(
            not self.encoder,
            f"{subject} is a {self.config.model_type}, which is not a causal language model. `treadle classify` trains "
            "it as a classifier, and treadle.fit for any other job.",
        )

    def skeleton(self) -> PreTrainedModel:
        """Return the model on the meta device, with no weights."""
        with torch.device("meta"), as_input_error("The model cannot be built from its config"):
            return build_random(self.config, dtype=None, towers=self.towers)


def find_model(
    model: str | dict[str, Any],
    *,
    revision: str | None = None,
    weights: bool = True,
    base_revision: str | None = None,
    towers: bool = False,
) -> ModelSource:
    """Find a model or an adapter by its hub id or its folder.

    Without `weights`, the source builds a model with random weights, and `model` may also be a config, as a file or a
    dict. `base_revision` pins the base model of an adapter. With `towers`, a multimodal model is loaded whole.
    """
    if isinstance(model, dict) or Path(model).expanduser().is_file():
        require(not weights, f"The model is a config with no weights. Name a model's folder. {_FROM_SCRATCH_ADVICE}")
        settings = model if isinstance(model, dict) else read_json(Path(model).expanduser())
        return _random_source(_config_from(settings), settings, towers=towers)

    repository, config_file = locate(model, revision)
    if weights and repository.commit is None:
        require(
            _weight_files(config_file.parent),
            f"The model {model} has no weights. {_FROM_SCRATCH_ADVICE}",
        )
    settings = read_json(config_file)
    if config_file.name == ADAPTER_CONFIG:
        require(weights, f"--model {model} is an adapter, so it cannot go with --from_scratch true.")
        return _adapter_source(repository, settings, base_revision=base_revision, towers=towers)

    with as_input_error(f"The config of the model {model} cannot be read"):
        config = AutoConfig.from_pretrained(repository.name, revision=repository.commit, trust_remote_code=False)
        _require_known_kind(config)
    without_weights = replace(
        _random_source(config, settings, towers=towers),
        name=repository.name,
        revision=repository.commit,
        tokenizer=partial(load_tokenizer, repository.name, repository.commit),
        processor=repository,
    )
    if not weights:
        return without_weights
    require_trainable_method(config, model)
    return _with_stored_weights(without_weights, repository)


def _random_source(config: PreTrainedConfig, settings: dict[str, Any], *, towers: bool) -> ModelSource:
    """Return the source of a model that is nothing but a config. `settings` are that config as it was written."""
    return ModelSource(
        name="",
        revision=None,
        config=config,
        config_identity=_config_identity(settings),
        load=partial(build_random, config, towers=towers),
        identity=lambda: "random weights",
        tokenizer=partial(refuse_missing_tokenizer, "A config alone"),
        towers=towers,
    )


def _with_stored_weights(without_weights: ModelSource, repository: Repository) -> ModelSource:
    config = without_weights.config
    load = partial(load_pretrained, repository, config, towers=without_weights.towers)

    def load_deferred() -> PreTrainedModel:
        with deferring_stacks():
            return load(None)

    def original() -> ModelSource:
        return source

    history = read_history(repository)
    may_have_updates = history is not None or repository.commit is None  # Asking the hub for a file takes time.
    source = replace(
        without_weights,
        history=history,
        merged_updates=partial(read_updates, repository) if may_have_updates else None,
        load=load,
        deferred=load_deferred,
        identity=partial(_weights_identity, repository),
        stop_tokens=partial(_stop_tokens, repository, config),
        original=original,
    )
    return source


def _adapter_source(
    repository: Repository, settings: dict[str, Any], *, base_revision: str | None, towers: bool
) -> ModelSource:
    name = repository.name
    classifier_file = repository.file(CLASSIFIER_CONFIG) if settings.get("task_type") == "SEQ_CLS" else None
    check_adapter(name, settings, has_labels=classifier_file is not None)
    base_name = settings["base_model_name_or_path"]
    base_revision = base_revision or settings.get("revision")
    _, base_config_file = locate(base_name, base_revision, flag=f"The adapter {name} needs its base model, but")
    require(
        base_config_file.name != ADAPTER_CONFIG,
        f"The base model of the adapter {name}, {base_name}, has an {ADAPTER_CONFIG} itself. It must be a whole model.",
    )
    # An adapter that comes with an image processor was trained on images, and so on the whole model.
    has_processor = any(repository.file(file) for file in PROCESSOR_FILES)
    base = find_model(base_name, revision=base_revision, towers=towers or has_processor)
    if classifier_file:
        base = _as_classifier(base, _config_from(read_json(classifier_file)))

    def load(dtype: torch.dtype | None) -> PreTrainedModel:
        model = base.load(torch.float32 if changes_base(settings) else dtype)
        load_adapter(model, repository)
        return model

    def identity() -> str:
        return f"{_weights_identity(repository)} on {base.identity()}"

    history = read_history(repository)
    merged_updates = base.merged_updates
    if history and history.quantize:  # The adapter's own file says what its run took out of the base model's weights.
        merged_updates = partial(read_updates, repository)
    return replace(
        base,
        history=history,
        merged_updates=merged_updates,
        name=name,
        revision=repository.commit,
        load=load,
        deferred=None,
        identity=identity,
        tokenizer=partial(_adapter_tokenizer, repository, base),
        adapter_rank=settings.get("r"),
        base=(base.name, base.revision),
        processor=repository if has_processor else base.processor,
    )


def _as_classifier(base: ModelSource, config: PreTrainedConfig) -> ModelSource:
    """Return the base model of a classifier's adapter with a head for the labels in `config`, for it to fill."""
    labels = labels_in(config)

    def load(dtype: torch.dtype | None) -> PreTrainedModel:
        assert labels
        return with_labels(base.load(dtype), labels, known=None)

    require(labels, f"The adapter's {CLASSIFIER_CONFIG} names fewer than two labels.")
    return replace(base, config=config, load=load)


def _adapter_tokenizer(repository: Repository, base: ModelSource) -> PreTrainedTokenizerBase:
    if repository.file(TOKENIZER_CONFIG):
        tokenizer = load_tokenizer(repository.name, repository.commit)
    else:
        tokenizer = base.tokenizer()
    template = repository.file("chat_template.jinja")  # This may be all that the adapter has of a tokenizer.
    if template and not isinstance(tokenizer.chat_template, dict):
        tokenizer.chat_template = template.read_text(encoding="utf-8")
    return tokenizer


def as_token_list(ids: int | Sequence[int] | None) -> list[int]:
    """Return an `eos_token_id` as a list, whichever form a config gives it in."""
    if ids is None:
        return []
    if isinstance(ids, int):
        return [ids]
    return list(ids)


def _stop_tokens(repository: Repository, config: PreTrainedConfig) -> list[int]:
    file = repository.file(GENERATION_CONFIG)
    settings = read_json(file) if file else config.get_text_config().to_dict()
    return as_token_list(settings.get("eos_token_id"))


def _config_from(settings: dict[str, Any]) -> PreTrainedConfig:
    require(
        settings.get("model_type") in CONFIG_MAPPING, "A config given as --model needs a model_type, such as llama."
    )
    with as_input_error("The config given as --model is not valid"):
        config = CONFIG_MAPPING[settings["model_type"]].from_dict(copy.deepcopy(settings))
        _require_known_kind(config)
    return config


def _require_known_kind(config: PreTrainedConfig) -> None:
    if describes_encoder(config):
        return
    is_known = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    is_masked = any("MaskedLM" in name for name in config.architectures or ())
    require(
        is_known and not config.is_encoder_decoder and not is_masked,
        f"The model is a {config.model_type}, which is not a causal language model, nor an encoder of BERT's kind. "
        "treadle.fit trains any other.",
    )


def _config_identity(settings: dict[str, Any]) -> str:
    kept = {key: value for key, value in settings.items() if key not in ("transformers_version", PATH_KEY)}
    text = json.dumps(kept, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _weights_identity(repository: Repository) -> str:
    """Return a hub repository's id, or the checksum of a local folder's weights, so that the folder may be moved."""
    if repository.commit is not None:
        return repository.name
    total = hashlib.sha256()
    for file in _weight_files(Path(repository.name)):
        with file.open("rb") as stream:
            total.update(hashlib.file_digest(stream, "sha256").digest())
    return f"weights {total.hexdigest()[:16]}"


def _weight_files(folder: Path) -> list[Path]:
    files: list[Path] = []
    for pattern in _WEIGHT_FILES:
        files += folder.glob(pattern)
    return sorted(files)
