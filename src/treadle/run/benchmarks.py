"""Implements `--eval.benchmarks`, which runs lm-eval's tasks on the model that is being trained.

Requests go through the trainer's own forward pass, so the choices of a question share the question's tokens.
"""

import logging
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import lm_eval
import numpy as np
import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from torch import Tensor
from transformers import PreTrainedModel

from treadle.choices import as_list
from treadle.data.sample import Example, Sample
from treadle.errors import InputError, first_line, require
from treadle.inference.requests import Request, Sampling
from treadle.inference.stops import stop_tokens
from treadle.inference.text import Decoder
from treadle.loop.options import EvalOptions
from treadle.model.backbone import POLICY
from treadle.model.forward.logprob_model import LogProbModel
from treadle.model.forward.micro_batcher import ObjectiveBatch
from treadle.model.objective import TokenBatch
from treadle.model.shape import shape_of
from treadle.report.jsonl import is_number
from treadle.rollout.backends.policy_sampler import PolicySampler
from treadle.tasks.context import Context
from treadle.tasks.models import LoadedModels
from treadle.tasks.rl.backends import policy_sampler

_REQUESTS_PER_BATCH = 1024
# These two are lm-eval's own defaults.
_DEFAULT_CONTEXT_LENGTH = 2048
_DEFAULT_NEW_TOKENS = 256

# lm-eval asks for a log-likelihood by a key of its own, the context's tokens, and the continuation's tokens.
_LikelihoodRequest = tuple[object, list[int], list[int]]


class Benchmarks:
    """Loads lm-eval's tasks and their data at once, so that a wrong name stops the run before it trains."""

    def __init__(self, options: EvalOptions) -> None:
        logging.getLogger("lm_eval").setLevel(logging.ERROR)
        self._max_examples = options.max_examples
        self._names = []
        has_built_in_task = False
        for name in as_list(options.benchmarks):
            if name.endswith((".yaml", ".yml")):
                name = str(Path(name).expanduser())
                require(Path(name).is_file(), f"--eval.benchmarks: there is no file {name}.")
            else:
                has_built_in_task = True
            self._names.append(name)

        self._manager = TaskManager(include_defaults=has_built_in_task)  # Listing the built-in tasks takes seconds.
        try:
            self._manager.load(self._names)
        except Exception as error:  # lm-eval, datasets and the hub each have errors of their own.
            names = ", ".join(self._names)
            raise InputError(f"--eval.benchmarks {names} cannot be loaded: {first_line(error)}") from error

    def measure(self, model: "LiveModel") -> dict[str, float]:
        """Run the tasks, and return their results under the names TASK/METRIC. All ranks must call this together."""
        with _preserving_random_state():
            evaluation = lm_eval.simple_evaluate(
                model,
                tasks=self._names,
                task_manager=self._manager,
                limit=self._max_examples,
                bootstrap_iters=0,
                log_samples=False,
            )
        metrics = {}
        for task, results in evaluation["results"].items():
            for key, value in results.items():
                # A metric's key has the form "METRIC,FILTER". The other keys describe the task.
                if "," in key and "_stderr" not in key and is_number(value):
                    name = key.removesuffix(",none").replace(",", "/")
                    metrics[f"{task}/{name}"] = float(value)
        return metrics


@contextmanager
def _preserving_random_state() -> Iterator[None]:
    """Restore Python's and NumPy's random state afterwards, because lm-eval seeds both."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class LiveModel(TemplateLM):
    """Gives lm-eval access to the policy. It tokenizes requests exactly as lm-eval's own `hf` model does."""

    def __init__(self, context: Context, models: LoadedModels) -> None:
        super().__init__()
        self.tokenizer = context.tokenizer
        self._context = context
        self._models = models
        self._policy = cast(LogProbModel, models.engine.models[POLICY])
        self._model: PreTrainedModel = self._policy.model
        self._context_length = shape_of(self._model.config).context or _DEFAULT_CONTEXT_LENGTH

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        if self.tokenizer.bos_token_id is None:
            return self.eot_token_id
        return self.tokenizer.bos_token_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **unused: object) -> list[int]:
        if add_special_tokens is None:
            bos = self.tokenizer.bos_token
            starts_with_bos = bool(bos) and string.startswith(bos)
            add_special_tokens = not starts_with_bos
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens)

    def _loglikelihood_tokens(
        self, requests: Sequence[_LikelihoodRequest], **unused: object
    ) -> list[tuple[float, bool]]:
        """Return each continuation's log-prob, and whether greedy decoding would have produced it."""
        self._models.offload.for_generation(POLICY)
        results = []
        with self._at_temperature_one():
            for start in range(0, len(requests), _REQUESTS_PER_BATCH):
                self._context.mesh.ranks.run_on_all(self._context.check_stop)
                batch = requests[start : start + _REQUESTS_PER_BATCH]
                samples = [self._sample_of(context, continuation) for _, context, continuation in batch]
                results.extend(self._score(samples))
        return results

    @contextmanager
    def _at_temperature_one(self) -> Iterator[None]:
        """Turn off the temperature at which an RL task computes the policy's log-probs."""
        temperature = self._policy.temperature
        self._policy.temperature = None
        try:
            yield
        finally:
            self._policy.temperature = temperature

    def _sample_of(self, context: list[int], continuation: list[int]) -> Sample:
        """Return a sequence in which only the continuation is scored. If it is too long, it loses its start."""
        most_tokens = self._context_length + 1  # The last token is only predicted, and never read.
        tokens = np.array((context + continuation)[-most_tokens:], dtype=np.int64)
        first_scored = max(len(tokens) - len(continuation), 1)
        return Sample(tokens=tokens, scored=np.arange(len(tokens)) >= first_scored)

    def _score(self, samples: Sequence[Sample]) -> list[tuple[float, bool]]:
        batch = TokenBatch.of([Example(0, (sample,)) for sample in samples])
        data = ObjectiveBatch(batch, {POLICY: None}, counted=False, from_logits=_likeliest_token)
        logprobs = torch.zeros(batch.token_count, dtype=torch.float64)
        is_likeliest = torch.zeros(batch.token_count, dtype=torch.bool)
        for scores in self._models.engine.run(data, forward_only=True).outputs:
            logprobs[scores.index] = scores.values.double()
            is_likeliest[scores.index] = scores.from_logits == scores.targets

        lengths = [int(sample.scored.sum()) for sample in samples]
        results = []
        for sample_logprobs, sample_is_likeliest in zip(
            logprobs.split(lengths), is_likeliest.split(lengths), strict=True
        ):
            results.append((float(sample_logprobs.sum()), bool(sample_is_likeliest.all())))
        return results

    def loglikelihood_rolling(self, requests: Sequence[Instance], **unused: object) -> list[float]:
        """Return the log-prob of each whole text, which is scored in windows of the model's context length."""
        window_requests: list[_LikelihoodRequest] = []
        text_of_window = []
        for index, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0])
            windows = get_rolling_token_windows(
                tokens, prefix_token=self.prefix_token_id, max_seq_len=self._context_length, context_len=1
            )
            for window in windows:
                context, continuation = make_disjoint_window(window)
                window_requests.append((None, context, continuation))
                text_of_window.append(index)

        totals = [0.0] * len(requests)
        for index, (logprob, _) in zip(text_of_window, self._loglikelihood_tokens(window_requests), strict=True):
            totals[index] += logprob
        return totals

    def generate_until(self, requests: Sequence[Instance], **unused: object) -> list[str]:
        """Return the model's continuation of each prompt, up to the first of the request's stop strings."""
        stops = stop_tokens(self._model, self.tokenizer)
        decode = Decoder(self.tokenizer, stops)
        indices_by_sampling = defaultdict(list)  # Requests with equal settings are sampled as one batch.
        for index, request in enumerate(requests):
            _, settings = request.args
            indices_by_sampling[_sampling_of(settings, stops)].append(index)

        texts = [""] * len(requests)
        for sampling, indices in indices_by_sampling.items():
            most_prompt_tokens = max(self._context_length - sampling.max_new_tokens, 1)
            batch = []
            for index in indices:
                prompt, _ = requests[index].args
                batch.append(Request(prompt=self.tok_encode(prompt)[-most_prompt_tokens:], seed=index))
            with self._sampler.ready():
                completions = self._sampler.sample(batch, sampling)
            for index, completion in zip(indices, completions, strict=True):
                texts[index] = _before_stop_strings(decode(completion.tokens), sampling.stop_strings)
        return texts

    @cached_property
    def _sampler(self) -> PolicySampler:
        """The sampler, which is built at first use, because many benchmarks generate nothing."""
        return policy_sampler(self._context, self._models)


def _sampling_of(settings: dict[str, Any], stops: tuple[int, ...]) -> Sampling:
    """Return the sampler's settings for a request's generation arguments, which have the names of `transformers`."""
    max_new_tokens = settings.get("max_new_tokens", _DEFAULT_NEW_TOKENS)
    temperature = 0.0
    if settings.get("do_sample"):
        temperature = settings.get("temperature", 1.0)
    stop_strings = as_list(settings.get("until") or [])
    return Sampling(
        max_new_tokens=settings.get("max_gen_toks", max_new_tokens),
        temperature=temperature,
        top_k=settings.get("top_k", 0),
        top_p=settings.get("top_p", 1.0),
        stop_tokens=stops,
        stop_strings=tuple(string for string in stop_strings if string),
    )


def _before_stop_strings(text: str, stop_strings: Sequence[str]) -> str:
    for string in stop_strings:
        text, _, _ = text.partition(string)
    return text


def _likeliest_token(logits: Tensor, teacher: Tensor | None) -> Tensor:
    return logits.argmax(-1).float()
