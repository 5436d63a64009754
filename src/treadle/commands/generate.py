"""`treadle generate`: sampling text from a model, for one prompt, a list of them or a file."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, overload

import torch

from treadle.checkpoint.restore import find_source
from treadle.commands.prompt_file import RepliesFile, read_prompts
from treadle.data.formats.chat import prompt_tokens
from treadle.data.formats.messages import Message
from treadle.data.options import DataOptions
from treadle.engine.hardware import choose_device, choose_dtype, use_expandable_segments
from treadle.engine.options import Device, Precision
from treadle.errors import require
from treadle.inference.native.sampler import NativeSampler
from treadle.inference.sampler import Request, Sampling
from treadle.inference.stops import stop_tokens
from treadle.inference.text import Decoder
from treadle.inference.untemplated import lacks_template, warn_if_untemplated
from treadle.model.images.processor import give_images
from treadle.model.loading.lora import has_lora, merge_lora
from treadle.seeds import derive_seed

logger = logging.getLogger(__name__)

Prompt = str | list[Message]
_AT_ONCE = 256  # prompts of a file; so many replies at most are lost when the command is stopped


class LoadedModel:
    """A model on its device, with any adapter merged, and all that sampling from it needs."""

    def __init__(self, model: str | Path, device: Device, precision: Precision) -> None:
        self.source, where = find_source(model), choose_device(device)
        require(not self.source.scalar, f"--model {model} is a reward model, which predicts no tokens.")
        self.tokenizer, dtype = self.source.tokenizer(), choose_dtype(precision, where)
        self.images = None
        if self.source.towers or not self.source.adapter_rank:  # an adapter from text may fit the language model alone
            self.images = give_images(self.tokenizer, self.source.config, self.source.processor)
        if self.images and not self.source.towers:
            self.source = find_source(model, revision=self.source.revision, towers=True)
        loaded = self.source.load(dtype)
        if has_lora(loaded):
            merge_lora(loaded)
        for weight in filter(torch.is_floating_point, loaded.parameters()):
            weight.data = weight.data.to(dtype)
        self.stop_tokens = stop_tokens(loaded, self.tokenizer)
        self.decode = Decoder(self.tokenizer, self.stop_tokens)
        use_expandable_segments(where)
        self.sampler = NativeSampler(loaded.to(where), self.tokenizer)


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
        loaded, self._template_kwargs = LoadedModel(model, device, precision), template_kwargs or {}
        self._source, self._tokenizer, self._stop_tokens = loaded.source, loaded.tokenizer, loaded.stop_tokens
        self._decode, self._sampler = loaded.decode, loaded.sampler

    @property
    def has_chat_template(self) -> bool:
        return bool(self._tokenizer.chat_template)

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
        given = [prompt] if isinstance(prompt, str) else list(prompt)
        conversation = bool(given) and all(isinstance(item, dict) for item in given)
        single, prompts = conversation or isinstance(prompt, str), [given] if conversation else given
        require(single or not on_text, "on_text follows one reply, so it does not go with a list of prompts.")
        sampling = self._sampling(max_new_tokens, temperature, top_k, top_p, stop)
        requests = [Request(self._tokens(each, chat), _seed(seed, index)) for index, each in enumerate(prompts)]
        completions = self._sampler.sample(requests, sampling, self._streaming(on_text) if on_text else None)
        texts = [self._decode(completion.tokens) for completion in completions]
        return texts[0] if single else texts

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
        examples, identity = read_prompts(options, self._tokenizer, self._source.context)
        job = hashlib.sha256(repr((self._source.identity(), identity, sampling, seed)).encode()).hexdigest()[:16]
        file = RepliesFile(Path(to), job, data)
        for start in range(file.count, len(examples), _AT_ONCE):
            some = examples[start : start + _AT_ONCE]
            requests = [Request(each.samples[0].tokens.tolist(), _seed(seed, each.id)) for each in some]
            replies = self._sampler.sample(requests, sampling)
            file.add(some, [self._decode(reply.tokens) for reply in replies], [reply.truncated for reply in replies])
            logger.info("Replied to %d of %d prompts.", file.count, len(examples))
        if file.truncated:
            logger.warning("%d of %d replies were cut off. See --max_new_tokens.", file.truncated, file.count)
        return file.finish()

    def _sampling(self, longest: int, temperature: float, top_k: int, top_p: float, stop: Sequence[str]) -> Sampling:
        strings = (stop,) if isinstance(stop, str) else tuple(stop)
        return Sampling(longest, temperature, top_k, top_p, self._stop_tokens, strings)

    def _tokens(self, prompt: Any, chat: bool | None) -> list[int]:
        messages = isinstance(prompt, list) and prompt and all(isinstance(item, dict) for item in prompt)
        require(messages or isinstance(prompt, str), f"A prompt is a string or a list of messages, not {prompt!r:.80}.")
        if chat is None:
            warn_if_untemplated(self._tokenizer, prompt, "pass chat=True or a list of messages; or else chat=False")
        elif chat and lacks_template(self._tokenizer, prompt):
            prompt = [{"role": "user", "content": prompt}]
        return prompt_tokens(self._tokenizer, prompt, self._template_kwargs)

    def _streaming(self, on_text: Callable[[str], object]) -> Callable[[int, int], None]:
        """The sampler's `on_token` for one reply."""
        tokens, shown = list[int](), 0

        def on_token(index: int, token: int) -> None:
            nonlocal shown
            tokens.append(token)
            text = self._decode(tokens).rstrip("\ufffd")  # half a character waits for its other bytes
            if len(text) > shown:
                on_text(text[shown:])
                shown = len(text)

        return on_token


def _seed(seed: int, index: int) -> int:
    """Each prompt has randomness of its own, and the first has that of a prompt alone."""
    return derive_seed(seed, "generate", index) if index else derive_seed(seed, "generate")
