"""Scores replies with a reward model. It reads a chat in the form in which `treadle reward` trains one."""

import copy
import logging
import math
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import TypeVar

import torch
from transformers import (
    AutoConfig,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from treadle.checkpoint.history import history_in
from treadle.checkpoint.marker import is_run, read_marker
from treadle.checkpoint.restore import checkpoint_behind, find_source
from treadle.data.formats.chat import Renderer
from treadle.data.formats.messages import Message, with_reply
from treadle.data.sample import Example
from treadle.errors import InputError, TreadleError, require
from treadle.model.loading.deferred import take_value
from treadle.model.loading.erasing import quantizing_would_erase
from treadle.model.loading.hub import ADAPTER_CONFIG, CONFIG, Repository, locate
from treadle.model.loading.quantize import quantize
from treadle.model.loading.source import ModelSource
from treadle.model.loading.trained import load_trained
from treadle.model.options import Quantization
from treadle.model.preparing.merged import dither
from treadle.rollout.rewards.scorers import ChatTokens, ForestScorer, PaddedScorer, can_pack

T = TypeVar("T")

log = logging.getLogger(__name__)


class FrozenRewardModel:
    """A sequence classifier that `--reward` names by its folder or hub id, or by a result of `treadle reward`.

    Its config and tokenizer are checked at once, and its weights load at first use. With `offload`, they are moved to
    host memory between batches. A hub model is loaded at its commit in `commits`, or else is pinned there. On a CPU, a
    decoder's matmuls run in `dtype`, which is the run's precision. On a GPU, a model computes in its stored type.
    """

    def __init__(
        self,
        source: str,
        *,
        device: torch.device,
        check_stop: Callable[[], None],
        offload: bool,
        quantization: Quantization | None,
        commits: dict[str, str],
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.name = Path(source).resolve().name
        self._source = _model_source(source)
        self._device = device
        self._dtype = dtype if device.type == "cpu" else torch.float32
        self._check_stop = check_stop
        self._offload = offload
        self._quantization = quantization
        self._warn_once = cache(log.warning)

        self._trained: ModelSource | None = None  # This is set if treadle has trained the model.
        if _needs_rebuilding(Path(self._source)):
            checkpoint = checkpoint_behind(Path(self._source))
            assert checkpoint
            self._repository = Repository(str(checkpoint.path))
            self._trained = find_source(checkpoint.path)
        else:
            self._repository, config_file = locate(self._source, commits.get(self._source), "--reward")
            if config_file.name == CONFIG and history_in(self._repository):
                self._trained = find_source(self._repository.name, revision=self._repository.commit)
        if self._repository.commit:
            commits[self._source] = self._repository.commit

        self._config = self._load_config()
        self._context_length = getattr(self._config.get_text_config(), "max_position_embeddings", None) or math.inf
        self.renderer = Renderer(self._load_tokenizer())

    def weight_bytes(self) -> int:
        """Return the size of the weights as they will be held on the device. No weights are loaded for this."""
        dtype = torch.float32 if self._device.type == "cpu" else self._config.dtype
        with torch.device("meta"):
            model = AutoModelForSequenceClassification.from_config(copy.deepcopy(self._config), dtype=dtype)
            if self._quantization:
                quantize(model.requires_grad_(False), self._quantization)
        return sum(weight.nbytes for weight in model.parameters())

    def score(self, examples: Sequence[Example], texts: Sequence[str]) -> list[float | None]:
        """Return the score of each reply. A chat that is longer than the model's context is read without its start."""
        chats = []
        for example, text in zip(examples, texts, strict=True):
            chats.append(tuple(self.renderer.chat_tokens(_chat(example, text))))
        return self.score_tokens(chats, row_numbers=[example.id for example in examples])

    def score_tokens(self, chats: Sequence[ChatTokens], *, row_numbers: Sequence[int]) -> list[float | None]:
        """Return the score of each chat that `renderer` has tokenized. An error names the chat by its row's number."""
        chats = [self._within_context(chat) for chat in chats]
        # Equal replies are scored once, so that rounding cannot give one of them an advantage.
        score_by_chat = self._score_chats(set(chats))

        scores = [score_by_chat.get(chat) for chat in chats]
        for row, score in zip(row_numbers, scores, strict=True):
            if score is not None and not math.isfinite(score):
                raise TreadleError(f"The reward model {self._source} gave {score} on row {row}'s prompt.")
        return scores

    def _within_context(self, chat: ChatTokens) -> ChatTokens:
        """Return the chat's first token and as many of its last as fit. Without a score, long replies would go free."""
        if len(chat) <= self._context_length:
            return chat
        self._warn_once(
            f"The reward model {self._source} reads at most {self._context_length} tokens, so it scores longer chats "
            "without their start."
        )
        start = len(chat) - int(self._context_length) + 1
        return (chat[0], *chat[start:])

    def _score_chats(self, chats: set[ChatTokens]) -> dict[ChatTokens, float]:
        if not chats:
            return {}
        scorer = self._scorer
        by_length = sorted(chats, key=lambda chat: (len(chat), chat))
        self._model.to(self._device)
        scores = scorer.score(by_length, self._check_stop)
        if self._offload:
            self._model.cpu()
        return dict(zip(by_length, scores, strict=True))

    def _load_config(self) -> PretrainedConfig:
        config = self._trained.config if self._trained else self._load(AutoConfig.from_pretrained)
        architectures = config.architectures or ()
        is_classifier = any(name.endswith("ForSequenceClassification") for name in architectures)
        require(
            is_classifier and config.num_labels == 1,
            f"{self._source} is not a reward model, which is a sequence classifier with one label. "
            "`treadle reward` trains one from it.",
        )
        return config

    def _load_tokenizer(self) -> PreTrainedTokenizerBase:
        if self._trained:
            return self._trained.tokenizer()
        tokenizer = self._load(AutoTokenizer.from_pretrained)
        # Where the tokenizer's files are missing, `transformers` makes up one that knows no text.
        tokens = tokenizer.encode("a", add_special_tokens=False)
        require(
            tokens not in ([], [tokenizer.unk_token_id]),
            f"The reward model {self._source} has no tokenizer. Save the one that it was trained with beside it.",
        )
        return tokenizer

    @cached_property
    def _scorer(self) -> ForestScorer | PaddedScorer:
        model = self._model
        if not can_pack(model, self._device):
            return PaddedScorer(model, self._device)
        if self._dtype != torch.float32:  # Rounding to the nearest 16-bit number could undo a short training.
            dither(model.parameters(), self._dtype)
            _read_deferred_weights(model)
        return ForestScorer(model, self._device, self._dtype)

    @cached_property
    def _model(self) -> PreTrainedModel:
        """The classifier, which is loaded at first use. On a CPU it is loaded in float32."""
        on_cpu = self._device.type == "cpu"
        # Loading may draw random numbers, which must not change the run's.
        with torch.random.fork_rng(devices=[]):
            model = self._load_weights(torch.float32 if on_cpu and not self._quantization else None)
        if self._quantization:
            self._quantize(model.requires_grad_(False), self._quantization)
        _read_deferred_weights(model)
        if on_cpu:
            model = model.float()
        return model.requires_grad_(False).eval()

    def _load_weights(self, dtype: torch.dtype | None) -> PreTrainedModel:
        """Load the classifier in `dtype`, or with None in its stored type."""
        if self._trained:
            return load_trained(self._trained, dtype, deferred=dtype is None)
        model, loading_info = self._load(
            AutoModelForSequenceClassification.from_pretrained,
            dtype=dtype or "auto",
            use_kernels=False,
            output_loading_info=True,
        )
        missing = sorted(loading_info["missing_keys"])
        require(not missing, f"The reward model {self._source} has no weights for {', '.join(missing[:3])}.")
        return model

    def _quantize(self, model: PreTrainedModel, kind: Quantization) -> None:
        """Quantise the classifier, unless that would erase its training."""
        history = self._trained.history if self._trained else None
        is_published = history is None and self._repository.commit
        if not is_published and quantizing_would_erase(model, kind, history):
            log.warning(
                "The reward model %s is not quantised, because that would erase its training. If QLoRA trained it, "
                "name that run's folder to save the memory.",
                self._source,
            )
            return
        quantize(model, kind)

    def _load(self, from_pretrained: Callable[..., T], **options: object) -> T:
        """Load a part of the model at its pinned commit, and never run its repository's code."""
        repository = self._repository
        try:
            return from_pretrained(repository.name, revision=repository.commit, trust_remote_code=False, **options)
        except (OSError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise InputError(f"--reward {self._source} does not load as a reward model: {reason}") from error


def _read_deferred_weights(model: PreTrainedModel) -> None:
    for weight in model.parameters():
        weight.data = take_value(weight)


def _model_source(source: str) -> str:
    """Return the `model/` inside a finished run's folder, and any other source as it is."""
    folder = Path(source)
    if is_run(folder) and read_marker(folder)["finished"] is None:
        return source  # Any model/ is from before the run went on.
    if (folder / "model").is_dir() and not (folder / CONFIG).exists():
        return str(folder / "model")
    return source


def _needs_rebuilding(folder: Path) -> bool:
    """Return whether this is a run, a checkpoint or a run's adapter/, none of which transformers can load."""
    is_whole_model = (folder / CONFIG).exists() and not (folder / ADAPTER_CONFIG).exists()
    return not is_whole_model and checkpoint_behind(folder) is not None


def _chat(example: Example, reply: str) -> list[Message]:
    """Return the prompt's messages followed by the reply. A string prompt becomes a user message."""
    prompt = example.conversation or [{"role": "user", "content": example.prompt}]
    return with_reply(prompt, [{"role": "assistant", "content": reply}])
