"""`treadle generate`: sampling text from a model, for one prompt, a list of them or a file."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import wraps
from pathlib import Path
from typing import Any, Literal, TypeVar, cast, overload

from treadle.commands.loaded_model import LoadedModel
from treadle.commands.replies.options import ReplyOptions
from treadle.commands.replies.settings import ReplySettings
from treadle.commands.replies.writing import write_replies
from treadle.data.formats.chat import prompt_tokens
from treadle.data.formats.messages import Message
from treadle.data.options import DataOptions
from treadle.engine.options import Device, Precision
from treadle.errors import require
from treadle.inference.requests import Completion, Request, Sampling
from treadle.inference.schemas import Schema
from treadle.inference.text import PARTIAL_CHARACTER
from treadle.inference.untemplated import lacks_template

logger = logging.getLogger(__name__)

Prompt = str | list[Message]
Method = TypeVar("Method", bound=Callable[..., object])

_DEFAULT_DATA_OPTIONS = DataOptions()


def generate(
    model: str | Path, data: Any, to: str | Path, *, prompt_field: str | None = None, **keywords: Any
) -> dict[str, float]:
    """Write replies to the prompts of `data` to the JSON Lines file `to`. If it is stopped, the same call goes on.

    The keywords are those of `Generator`, and `samples`, `reward`, `keep`, `min_reward`, `reward_timeout`, `judge` and
    `sandbox`. Return the metrics of the replies, such as `reward` and `pass@1`, and as `kept` the number of rows.
    """
    options, generator_keywords = _split_off_reply_options(keywords)
    generator = Generator(model, **generator_keywords)
    return generator._write(data, to, prompt_field, generator._settings, options)


def _split_off_reply_options(keywords: dict[str, Any]) -> tuple[ReplyOptions, dict[str, Any]]:
    """Return the `ReplyOptions` among these keywords, and all the other keywords."""
    others = dict(keywords)
    given = {field.name: others.pop(field.name) for field in fields(ReplyOptions) if field.name in others}
    return ReplyOptions(**given), others


def _with_defaults_of_generator(method: Method) -> Method:
    """Let a method of `Generator` take each setting that a call leaves out from the constructor's arguments."""

    @wraps(method)
    def with_defaults(generator: "Generator", *arguments: object, **settings: object) -> object:
        return method(generator, *arguments, **(vars(generator._settings) | settings))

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
        self._settings = ReplySettings(
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            frequency_penalty=frequency_penalty,
            presence_penalty=presence_penalty,
            repetition_penalty=repetition_penalty,
            schema=schema,
            stop=stop,
            seed=seed,
            chat=chat,
            system=system,
        )
        self._settings.sampling()  # This and the next line refuse a bad value before the model loads.
        self._settings.grammar()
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

        settings = ReplySettings(
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            frequency_penalty=frequency_penalty,
            presence_penalty=presence_penalty,
            repetition_penalty=repetition_penalty,
            schema=schema,
            stop=stop,
            seed=seed,
            chat=chat is not False,
            system=system,
        )
        sampling = settings.sampling(self._loaded.stop_tokens)
        grammar = settings.grammar()
        requests = []
        for index, given in enumerate(prompts):
            tokens = self._tokens(given, chat=settings.chat, system=settings.system)
            requests.append(Request(tokens, settings.seed_of(index), grammar=grammar))
        if on_text:
            return self._stream(requests[0], sampling, on_text)
        completions = self._loaded.sampler.sample(requests, sampling)
        if grammar:
            _warn_of_incomplete_json(completions)
        texts = [self._loaded.decode(completion.tokens) for completion in completions]
        return texts[0] if is_single else texts

    def write_replies(self, data: Any, to: str | Path, *, prompt_field: str | None = None, **keywords: Any) -> Path:
        """Do as `treadle.generate` does, with the model that is loaded, and return the path of the file.

        `data` is read as the prompts of RL are, or is a text file with a prompt on each line.
        """
        options, settings = _split_off_reply_options(keywords)
        self._write(data, to, prompt_field, replace(self._settings, **settings), options)
        return Path(to).expanduser()

    def _write(
        self, data: Any, to: str | Path, prompt_field: str | None, settings: ReplySettings, options: ReplyOptions
    ) -> dict[str, float]:
        prompt_field = prompt_field or self._data_options.prompt_field
        data_options = replace(self._data_options, train=data, prompt_field=prompt_field)
        return write_replies(self._loaded, data_options, Path(to).expanduser(), settings, options)

    def _tokens(self, prompt: Prompt, *, chat: bool, system: str | None) -> list[int]:
        tokenizer = self._loaded.tokenizer
        is_prompt = isinstance(prompt, str) or _is_conversation(prompt)
        require(is_prompt, f"A prompt is a string or a list of messages, not {prompt!r:.80}.")
        system = system or self._data_options.system
        if chat and lacks_template(tokenizer, prompt):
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
