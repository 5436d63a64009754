"""`treadle generate`: sampling text from a model, for one prompt, a list of them or a file."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, overload

from treadle.checkpoint.restore import find_source
from treadle.commands.prompt_file import RepliesFile, read_prompts
from treadle.data.formats.chat import prompt_tokens
from treadle.data.formats.messages import Message
from treadle.data.options import DataOptions
from treadle.engine.allocators import use_expandable_segments
from treadle.engine.hardware import choose_device, choose_dtype
from treadle.engine.options import Device, Precision
from treadle.errors import require
from treadle.inference.requests import Request, Sampling
from treadle.inference.sampling.sampler import Sampler
from treadle.inference.stops import stop_tokens
from treadle.inference.text import PARTIAL_CHARACTER, Decoder
from treadle.inference.untemplated import lacks_template, warn_if_untemplated
from treadle.model.images.processor import give_images
from treadle.model.loading.lora import has_lora
from treadle.model.weights.merge import merge_lora
from treadle.seeds import derive_seed

logger = logging.getLogger(__name__)

Prompt = str | list[Message]
_AT_ONCE = 256  # So many prompts of a file are sampled together, and so many replies at most are lost in a stop.


class LoadedModel:
    """A model on its device, with any adapter merged, and all that sampling from it needs."""

    def __init__(self, model: str | Path, device: Device, precision: Precision) -> None:
        self.source = find_source(model)
        chosen_device = choose_device(device)
        require(not self.source.scalar, f"--model {model} is a reward model, which predicts no tokens.")
        self.tokenizer = self.source.tokenizer()
        dtype = choose_dtype(precision, chosen_device)

        self.images = None
        # An adapter that was trained on text may fit the language model alone, without its towers.
        if self.source.towers or not self.source.adapter_rank:
            self.images = give_images(self.tokenizer, self.source.config, self.source.processor)
        if self.images and not self.source.towers:
            self.source = find_source(model, revision=self.source.revision, towers=True)

        loaded = self.source.load(dtype)
        if has_lora(loaded):
            merge_lora(loaded)
        for weight in loaded.parameters():
            if weight.is_floating_point():
                weight.data = weight.data.to(dtype)

        self.stop_tokens = stop_tokens(loaded, self.tokenizer)
        self.decode = Decoder(self.tokenizer, self.stop_tokens)
        use_expandable_segments(chosen_device)
        self.sampler = Sampler(loaded.to(chosen_device), self.tokenizer)


class Generator:
    """A model that is loaded once, and then called for text.

    `model` is a hub id, or the folder of a model, an adapter, a run or a checkpoint. `template_kwargs` are variables
    for its chat template, such as {"enable_thinking": False}.
    """

    def __init__(
        self,
        model: str | Path,
        *,
        device: Device = "auto",
        precision: Precision = "auto",
        template_kwargs: dict[str, Any] | None = None,
    ) -> None:
        self._loaded = LoadedModel(model, device, precision)
        self._template_kwargs = template_kwargs or {}

    @property
    def has_chat_template(self) -> bool:
        return bool(self._loaded.tokenizer.chat_template)

    @overload
    def __call__(self, prompt: Prompt, **settings: Any) -> str: ...
    @overload
    def __call__(self, prompt: Sequence[Prompt], **settings: Any) -> list[str]: ...
    def __call__(  # type: ignore[misc]
        self,
        prompt: Any,
        *,
        max_new_tokens: int = 256,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        stop: Sequence[str] = (),
        seed: int = 0,
        chat: bool | None = None,
        on_text: Callable[[str], object] | None = None,
    ) -> str | list[str]:
        """Continue a string, or reply to messages. A list of such prompts is sampled together, and gives a list.

        Temperature 0 is greedy. With `chat`, a string is a user's message. `on_text` gets the text as it comes.
        """
        is_single = isinstance(prompt, str)
        if not is_single:
            prompt = list(prompt)
            is_single = _is_conversation(prompt)
        prompts = [prompt] if is_single else prompt
        require(is_single or not on_text, "on_text follows one reply, so it does not go with a list of prompts.")

        sampling = self._sampling(max_new_tokens, temperature, top_k, top_p, stop)
        requests = [Request(self._tokens(given, chat), _seed(seed, index)) for index, given in enumerate(prompts)]
        if on_text:
            return self._stream(requests[0], sampling, on_text)
        completions = self._loaded.sampler.sample(requests, sampling)
        texts = [self._loaded.decode(completion.tokens) for completion in completions]
        return texts[0] if is_single else texts

    def write_replies(
        self,
        data: Any,
        to: str | Path,
        *,
        max_new_tokens: int = 256,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        stop: Sequence[str] = (),
        seed: int = 0,
        chat: bool = True,
        system: str | None = None,
        prompt_field: str | None = None,
    ) -> Path:
        """Write a reply to each prompt of `data` to the JSON Lines file `to`. If it is stopped, the same call goes on.

        `data` is read as the prompts of RL are, or is a text file with a prompt on each line.
        """
        sampling = self._sampling(max_new_tokens, temperature, top_k, top_p, stop)
        options = DataOptions(
            train=data,
            prompt_field=prompt_field,
            overlong="refuse",
            template_kwargs=self._template_kwargs,
            system=system,
            chat_prompts=chat and self.has_chat_template,
        )
        source = self._loaded.source
        examples, data_identity = read_prompts(options, self._loaded.tokenizer, source.context)
        job = repr((source.identity(), data_identity, sampling, seed))
        file = RepliesFile(Path(to), hashlib.sha256(job.encode()).hexdigest()[:16], data)
        for start in range(file.count, len(examples), _AT_ONCE):
            batch = examples[start : start + _AT_ONCE]
            requests = [Request(example.samples[0].tokens.tolist(), _seed(seed, example.id)) for example in batch]
            replies = self._loaded.sampler.sample(requests, sampling)
            texts = [self._loaded.decode(reply.tokens) for reply in replies]
            file.add(batch, texts, truncated=[reply.truncated for reply in replies])
            logger.info("Replied to %d of %d prompts.", file.count, len(examples))
        if file.truncated:
            logger.warning("%d of %d replies were cut off. See --max_new_tokens.", file.truncated, file.count)
        return file.finish()

    def _sampling(
        self, max_new_tokens: int, temperature: float, top_k: int, top_p: float, stop: Sequence[str]
    ) -> Sampling:
        return Sampling(
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            stop_tokens=self._loaded.stop_tokens,
            stop_strings=(stop,) if isinstance(stop, str) else tuple(stop),
        )

    def _tokens(self, prompt: Prompt, chat: bool | None) -> list[int]:
        tokenizer = self._loaded.tokenizer
        is_prompt = isinstance(prompt, str) or _is_conversation(prompt)
        require(is_prompt, f"A prompt is a string or a list of messages, not {prompt!r:.80}.")
        if chat is None:
            warn_if_untemplated(tokenizer, prompt, "pass chat=True or a list of messages; or else chat=False")
        elif chat and lacks_template(tokenizer, prompt):
            prompt = [{"role": "user", "content": prompt}]
        return prompt_tokens(tokenizer, prompt, self._template_kwargs)

    def _stream(self, request: Request, sampling: Sampling, on_text: Callable[[str], object]) -> str:
        """Sample one reply and return its text, which `on_text` gets piece by piece on the way."""
        tokens: list[int] = []
        shown = 0
        has_images = any(token < 0 for token in request.prompt)
        with self._loaded.sampler.open_engine(images=has_images) as engine:
            engine.add_request(request, sampling)
            while engine.has_requests:
                for output in engine.step():
                    tokens += output.new_tokens
                text = self._loaded.decode(tokens).rstrip(PARTIAL_CHARACTER)  # That waits for its other bytes.
                if len(text) > shown:
                    on_text(text[shown:])
                    shown = len(text)
        return self._loaded.decode(tokens)


def _is_conversation(prompt: object) -> bool:
    return isinstance(prompt, list) and bool(prompt) and all(isinstance(item, dict) for item in prompt)


def _seed(seed: int, index: int) -> int:
    """Return the seed of the prompt with this index. The first of a list gets the seed of a prompt alone."""
    if index == 0:
        return derive_seed(seed, "generate")
    return derive_seed(seed, "generate", index)
