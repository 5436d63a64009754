"""`treadle generate`: sampling text from a model, for one prompt, a list of them or a file."""

import hashlib
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any, Literal, TypeVar, cast, overload

import torch

from treadle.checkpoint.restore import find_source
from treadle.commands.prompt_file import RepliesFile, read_prompts
from treadle.data.corpus import open_corpus
from treadle.data.formats.chat import Renderer, prompt_tokens
from treadle.data.formats.messages import Message
from treadle.data.images.store import ImageStore
from treadle.data.options import DataOptions
from treadle.engine.allocators import use_expandable_segments
from treadle.engine.hardware import choose_device, choose_dtype
from treadle.engine.options import Device, Precision
from treadle.errors import require
from treadle.inference.grammar import json_grammar, read_schema
from treadle.inference.requests import Completion, Request, Sampling
from treadle.inference.sampling.quantizing import load_in_int8
from treadle.inference.sampling.runners.adapters import Adapter
from treadle.inference.sampling.sampler import Sampler
from treadle.inference.schemas import Schema
from treadle.inference.stops import stop_tokens
from treadle.inference.text import PARTIAL_CHARACTER, Decoder
from treadle.inference.untemplated import lacks_template
from treadle.model.images.processor import give_images
from treadle.model.loading.tokenizer import names_a_tokenizer, take_template
from treadle.model.preparing.merged import load_merged
from treadle.seeds import derive_seed

logger = logging.getLogger(__name__)

Prompt = str | list[Message]
Method = TypeVar("Method", bound=Callable[..., object])

_AT_ONCE = 256  # So many prompts of a file are sampled together, and so many replies at most are lost in a stop.
_DEFAULT_DATA_OPTIONS = DataOptions()


class LoadedModel:
    """A model on its device, with any adapter merged, and all that sampling from it needs.

    `data_options` may give it another chat template, that template's variables, and the settings for its images.
    `adapters` stay beside the model, and a request may choose one by its name.
    """

    def __init__(
        self,
        model: str | Path,
        device: Device,
        precision: Precision,
        data_options: DataOptions = _DEFAULT_DATA_OPTIONS,
        quantize: Literal["int8"] | None = None,
        adapters: Mapping[str, Adapter] | None = None,
    ) -> None:
        require(
            isinstance(model, str | Path),
            f"The model is a {type(model).__name__}, and not a hub id or a folder. Pass the folder of its run, or "
            "one that `save_pretrained` has written.",
        )
        self.source = find_source(model)
        chosen_device = choose_device(device)
        self.source.require_decoder(f"--model {model}")
        require(not self.source.scalar, f"--model {model} is a reward model, which predicts no tokens.")
        self.tokenizer = self.source.tokenizer()
        dtype = choose_dtype(precision, chosen_device)
        if quantize is not None:
            _check_quantize(quantize, chosen_device, precision)

        store = ImageStore(data_options.max_image_pixels, data_options.fetch_images)
        self.images = give_images(
            self.tokenizer, self.source.config, self.source.processor, store, data_options.image_kwargs
        )
        if self.images and not self.source.towers:
            self.source = find_source(model, revision=self.source.revision, towers=True)
        require(
            self.images or not data_options.image_kwargs,
            f"--model {model} takes no images, so --data.image_kwargs would have no effect.",
        )
        if data_options.template is not None:
            self._use_template(data_options.template)
        Renderer(self.tokenizer, data_options.template_kwargs).check_variables("--template_kwargs")

        loaded = load_in_int8(self.source) if quantize else load_merged(self.source, dtype)
        self.stop_tokens = stop_tokens(loaded, self.tokenizer)
        self.decode = Decoder(self.tokenizer, self.stop_tokens)
        use_expandable_segments(chosen_device)
        self.sampler = Sampler(loaded.to(chosen_device), self.tokenizer, is_frozen=True, adapters=adapters)

    def _use_template(self, template: str) -> None:
        """Give the tokenizer the chat template of `--data.template`, which is read and checked as in training."""
        if not names_a_tokenizer(template):
            corpus = open_corpus("prompt", DataOptions(template=template), self.tokenizer, context=None, seed=0)
            self.tokenizer.chat_template = corpus.config.renderer.saved_template(scorer=False)
            return
        token_count = len(self.tokenizer)
        take_template(self.tokenizer, template)
        require(
            len(self.tokenizer) == token_count,
            f"--data.template {template} writes special tokens that the model does not have. Train the model with "
            "that template first.",
        )


def _check_quantize(quantize: str, device: torch.device, precision: Precision) -> None:
    require(quantize == "int8", f"--quantize must be int8 for generating text, not {quantize!r}.")
    require(
        device.type == "cpu",
        f"--quantize int8 generates only on a CPU, and the device is {device}. Pass --device cpu, or leave it out.",
    )
    require(
        precision in ("auto", "float32"),
        f"--quantize int8 multiplies in float32, so --precision {precision} would have no effect. Pass only one.",
    )


def _with_defaults_of_generator(method: Method) -> Method:
    """Let a method of `Generator` take each setting that a call leaves out from the constructor's arguments."""

    @wraps(method)
    def with_defaults(generator: "Generator", *arguments: object, **settings: object) -> object:
        return method(generator, *arguments, **(generator.settings | settings))

    return cast(Method, with_defaults)


class Generator:
    """A model that is loaded once, and then called for text.

    `model` is a hub id, or the folder of a model, an adapter, a run or a checkpoint. With `quantize="int8"` it has
    8-bit weights, which make a single reply faster on a CPU. `template_kwargs` are variables for its chat
    template, such as {"enable_thinking": False}. `data_options` says how prompts and images are read, as the
    `--data.*` flags do. The keywords after it are the settings of each call that does not give its own.
    """

    def __init__(
        self,
        model: str | Path,
        *,
        device: Device = "auto",
        precision: Precision = "auto",
        quantize: Literal["int8"] | None = None,
        template_kwargs: dict[str, Any] | None = None,
        data_options: DataOptions = _DEFAULT_DATA_OPTIONS,
        max_new_tokens: int = 256,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        repetition_penalty: float = 1.0,
        schema: Schema | str | Path | None = None,
        stop: Sequence[str] = (),
        seed: int = 0,
        chat: bool = True,
        system: str | None = None,
    ) -> None:
        numbers: dict[str, Any] = {
            "max_new_tokens": max_new_tokens,
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "min_p": min_p,
            "frequency_penalty": frequency_penalty,
            "presence_penalty": presence_penalty,
            "repetition_penalty": repetition_penalty,
        }
        Sampling(**numbers)  # This and the next line refuse a bad value before the model loads.
        _grammar(schema, stop)
        self.settings = {
            **numbers,
            "schema": schema,
            "stop": stop,
            "seed": seed,
            "chat": chat,
            "system": system,
        }
        self._data_options = replace(data_options, template_kwargs=template_kwargs or data_options.template_kwargs)
        self._loaded = LoadedModel(model, device, precision, self._data_options, quantize)

    @property
    def has_chat_template(self) -> bool:
        return bool(self._loaded.tokenizer.chat_template)

    @overload
    def __call__(self, prompt: Prompt, **settings: Any) -> str: ...
    @overload
    def __call__(self, prompt: Sequence[Prompt], **settings: Any) -> list[str]: ...
    @_with_defaults_of_generator  # type: ignore[misc]
    def __call__(
        self,
        prompt: Any,
        *,
        max_new_tokens: int = 256,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        repetition_penalty: float = 1.0,
        schema: Schema | str | Path | None = None,
        stop: Sequence[str] = (),
        seed: int = 0,
        chat: bool | None = None,
        system: str | None = None,
        on_text: Callable[[str], object] | None = None,
    ) -> str | list[str]:
        """Reply to a string or to messages. A list of such prompts is sampled together, and gives a list.

        A string is a user's message if the model has a chat template. With `chat=False` it is continued as plain text.
        Temperature 0 is greedy. With a JSON `schema`, as a dict, JSON text or a file, a reply that ends is valid under
        it. `on_text` gets the text as it comes.
        """
        is_single = isinstance(prompt, str)
        if not is_single:
            prompt = list(prompt)
            is_single = _is_conversation(prompt)
        prompts = [prompt] if is_single else prompt
        require(is_single or not on_text, "on_text follows one reply, so it does not go with a list of prompts.")

        sampling = Sampling(
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            frequency_penalty=frequency_penalty,
            presence_penalty=presence_penalty,
            repetition_penalty=repetition_penalty,
            stop_tokens=self._loaded.stop_tokens,
            stop_strings=_stop_strings(stop),
        )
        grammar = _grammar(schema, stop)
        requests = []
        for index, given in enumerate(prompts):
            tokens = self._tokens(given, chat=chat, system=system)
            requests.append(Request(tokens, _seed(seed, index), grammar=grammar))
        if on_text:
            return self._stream(requests[0], sampling, on_text)
        completions = self._loaded.sampler.sample(requests, sampling)
        if grammar:
            _warn_of_incomplete_json(completions)
        texts = [self._loaded.decode(completion.tokens) for completion in completions]
        return texts[0] if is_single else texts

    @_with_defaults_of_generator
    def write_replies(
        self,
        data: Any,
        to: str | Path,
        *,
        max_new_tokens: int = 256,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        repetition_penalty: float = 1.0,
        schema: Schema | str | Path | None = None,
        stop: Sequence[str] = (),
        seed: int = 0,
        chat: bool = True,
        system: str | None = None,
        prompt_field: str | None = None,
    ) -> Path:
        """Write a reply to each prompt of `data` to the JSON Lines file `to`. If it is stopped, the same call goes on.

        `data` is read as the prompts of RL are, or is a text file with a prompt on each line.
        """
        sampling = Sampling(
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            frequency_penalty=frequency_penalty,
            presence_penalty=presence_penalty,
            repetition_penalty=repetition_penalty,
            stop_tokens=self._loaded.stop_tokens,
            stop_strings=_stop_strings(stop),
        )
        grammar = _grammar(schema, stop)
        system = system or self._data_options.system
        require(chat or not system, "--system needs the chat template, so it does not go with --chat false.")
        options = replace(
            self._data_options,
            train=data,
            prompt_field=prompt_field or self._data_options.prompt_field,
            overlong=self._data_options.overlong or "refuse",
            system=system,
            chat_prompts=chat and self.has_chat_template,
        )
        source = self._loaded.source
        examples, data_identity = read_prompts(options, self._loaded.tokenizer, source.context)
        job = repr((source.identity(), data_identity, sampling, seed)) + grammar
        file = RepliesFile(Path(to), hashlib.sha256(job.encode()).hexdigest()[:16], data)
        for start in range(file.count, len(examples), _AT_ONCE):
            batch = examples[start : start + _AT_ONCE]
            requests = []
            for example in batch:
                requests.append(Request(example.samples[0].tokens.tolist(), _seed(seed, example.id), grammar=grammar))
            replies = self._loaded.sampler.sample(requests, sampling)
            texts = [self._loaded.decode(reply.tokens) for reply in replies]
            file.add(batch, texts, truncated=[reply.truncated for reply in replies])
            logger.info("Replied to %d of %d prompts.", file.count, len(examples))
        if file.truncated:
            logger.warning("%d of %d replies were cut off. See --max_new_tokens.", file.truncated, file.count)
        return file.finish()

    def _tokens(self, prompt: Prompt, *, chat: bool | None, system: str | None) -> list[int]:
        tokenizer = self._loaded.tokenizer
        is_prompt = isinstance(prompt, str) or _is_conversation(prompt)
        require(is_prompt, f"A prompt is a string or a list of messages, not {prompt!r:.80}.")
        system = system or self._data_options.system
        if chat is not False and lacks_template(tokenizer, prompt):
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt, str):
            require(
                not system,
                "--system needs a chat, and this prompt is continued as plain text. Put that text in the prompt, or "
                "use a chat template (--chat, --data.template).",
            )
        elif system and prompt[0].get("role") not in ("system", "developer"):
            prompt = [{"role": "system", "content": system}, *prompt]
        return prompt_tokens(tokenizer, prompt, self._data_options.template_kwargs)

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
                    if output.completion and request.grammar:
                        _warn_of_incomplete_json([output.completion])
                text = self._loaded.decode(tokens).rstrip(PARTIAL_CHARACTER)  # That waits for its other bytes.
                if len(text) > shown:
                    on_text(text[shown:])
                    shown = len(text)
        text = self._loaded.decode(tokens)
        if len(text) > shown:
            on_text(text[shown:])
        return text


def _stop_strings(stop: Sequence[str]) -> tuple[str, ...]:
    return (stop,) if isinstance(stop, str) else tuple(stop)


def _grammar(schema: Schema | str | Path | None, stop: Sequence[str]) -> str:
    if schema is None:
        return ""
    require(not stop, "A stop string could end a reply in the middle of its JSON, so --schema goes with no --stop.")
    return json_grammar(read_schema(schema, "--schema"))


def _warn_of_incomplete_json(completions: Sequence[Completion]) -> None:
    cut_off = [completion for completion in completions if completion.truncated]
    if cut_off:
        logger.warning(
            "%d of %d replies were cut off, so their JSON may be incomplete. Raise --max_new_tokens, or bound the "
            "schema with maxLength and maxItems.",
            len(cut_off),
            len(completions),
        )


def _is_conversation(prompt: object) -> bool:
    return isinstance(prompt, list) and bool(prompt) and all(isinstance(item, dict) for item in prompt)


def _seed(seed: int, index: int) -> int:
    """Return the seed of the prompt with this index. The first of a list gets the seed of a prompt alone."""
    if index == 0:
        return derive_seed(seed, "generate")
    return derive_seed(seed, "generate", index)
