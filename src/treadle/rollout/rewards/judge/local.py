"""A judge that runs on the first rank's device, through treadle's own sampler."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

import torch
from transformers import PreTrainedModel

from treadle.checkpoint.restore import find_pinned_source
from treadle.data.formats.chat import Renderer
from treadle.errors import InputError, require
from treadle.inference.grammar import json_grammar
from treadle.inference.requests import Completion, Request, Sampling
from treadle.inference.sampling.sampler import Sampler
from treadle.inference.stops import stop_tokens_with
from treadle.inference.text import Decoder
from treadle.model.preparing.merged import load_merged
from treadle.model.shape import shape_of
from treadle.rollout.rewards.judge.backend import KeepVerdicts, NoVerdict
from treadle.rollout.rewards.judge.questions import LONGEST_REASON, InvalidVerdict, Question, Verdict

# The judge's KV cache holds this many tokens, or one whole context if that is shorter.
_CACHE_TOKENS = 32768
# Questions are sampled and stored in fixed batches, so that a resume has the same batches, and so the same rounding.
_BATCH_QUESTIONS = 64
# Even at four tokens for each character of its reason, a verdict is complete within this many.
_VERDICT_TOKENS = 4 * LONGEST_REASON + 64
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


class LocalJudge:
    """A chat model that decodes each verdict greedily, under the grammar of its schema.

    Its config and tokenizer are checked at once, and its weights load in `dtype` at first use. With `offload`, they are
    moved to host memory between batches. A hub model is loaded at its commit in `commits`, or else is pinned there.
    """

    def __init__(
        self,
        model: str,
        *,
        device: torch.device,
        dtype: torch.dtype,
        commits: dict[str, str],
        check_stop: Callable[[], None] = lambda: None,
        offload: bool = False,
    ) -> None:
        self._device = device
        self._dtype = dtype
        self._check_stop = check_stop
        self._offload = offload
        self._sampler: Sampler | None = None

        advice = "If an API serves this model, give its address with --judge.url."
        require(
            Path(model).expanduser().is_dir() or _HUB_ID.fullmatch(model),
            f"The judge {model} is neither a folder nor a hub id. {advice}",
        )
        try:
            self._source = find_pinned_source(model, commits)
            self._source.require_decoder("It")
        except InputError as error:
            raise InputError(f"The judge {model} cannot be loaded. {error} {advice}") from None
        self._tokenizer = self._source.tokenizer()
        require(
            self._tokenizer.chat_template and not self._source.scalar,
            f"The judge {model} is not a chat model. Name an instruction-tuned model, which has a chat template.",
        )
        self._context = min(self._source.context or _CACHE_TOKENS, _CACHE_TOKENS)
        # The grammar leaves no room for reasoning, so a template that would open it is told not to.
        self._renderer = Renderer(self._tokenizer, {"enable_thinking": False})
        self._stop_tokens = stop_tokens_with(self._source.stop_tokens(), self._tokenizer)
        self._decode = Decoder(self._tokenizer, self._stop_tokens)
        added_tokens = self._tokenizer.added_tokens_decoder.values()
        self.special_tokens: Sequence[str] = [
            token.content for token in added_tokens if token.special and token.content.strip()
        ]

    def memory_bytes(self) -> int:
        """Return the size of the weights and the full KV cache. No weights are loaded for this."""
        shape = shape_of(self._source.config)
        cached_values = self._context * shape.attention_layers * 2 * shape.kv_heads * shape.head_size
        return (self._source.skeleton().num_parameters() + cached_values) * self._dtype.itemsize

    def ask(self, questions: Sequence[Question], keep: KeepVerdicts) -> None:
        if self._sampler is None:
            self._sampler = Sampler(
                self._model.to(self._device),
                self._tokenizer,
                cache_tokens=self._context,
                compile=False,
                check_stop=self._check_stop,
                is_frozen=True,
            )
        longest = _VERDICT_TOKENS * max(question.reply_count for question in questions)
        sampling = Sampling(max_new_tokens=longest, temperature=0.0, stop_tokens=self._stop_tokens)
        try:
            for start in range(0, len(questions), _BATCH_QUESTIONS):
                batch = questions[start : start + _BATCH_QUESTIONS]
                completions = self._sampler.sample([self._request(question) for question in batch], sampling)
                answers = zip(batch, completions, strict=True)
                keep({question: self._read(question, completion) for question, completion in answers})
        finally:
            if self._offload and self._device.type != "cpu":
                self._sampler = None
                self._model.cpu()

    def _request(self, question: Question) -> Request:
        try:
            prompt = self._renderer.prompt_tokens(question.messages)
        except InputError:  # Some templates have no system message.
            together = f"{question.instructions}\n\n{question.material}"
            prompt = self._renderer.prompt_tokens([{"role": "user", "content": together}])
        if len(prompt) >= self._context:
            raise self._too_long(question)
        limit = min(_VERDICT_TOKENS * question.reply_count, self._context - len(prompt))
        return Request(prompt=prompt, seed=0, limit=limit, grammar=json_grammar(question.schema()))

    def _read(self, question: Question, completion: Completion) -> list[Verdict]:
        try:
            return question.read(self._decode(completion.tokens))
        except InvalidVerdict:  # Under the grammar, an answer is invalid only if it was cut off.
            raise self._too_long(question) from None

    def _too_long(self, question: Question) -> NoVerdict:
        remedy = "Shorten the rubric, lower --rollout.max_new_tokens, or take a judge with a longer context."
        if question.reply_count > 1:
            remedy += " With --judge.mode score, it reads one reply at a time."
        problem = f"reads at most {self._context} tokens, which cannot hold a question and its verdict"
        return NoVerdict(question, problem=problem, remedy=remedy)

    @cached_property
    def _model(self) -> PreTrainedModel:
        # Loading may draw random numbers, which must not change the run's.
        with torch.random.fork_rng(devices=[]):
            return load_merged(self._source, self._dtype).requires_grad_(False).eval()
