"""Implements `--eval.replies`, which shows the model's own replies to a few held-out prompts in tasks such as SFT."""

from collections.abc import Sequence
from itertools import takewhile

from treadle.data.sample import Example, Sample
from treadle.inference.requests import Request, Sampling
from treadle.inference.stops import stop_tokens
from treadle.inference.text import Decoder
from treadle.loop.options import EvalOptions
from treadle.model.backbone import POLICY
from treadle.report.jsonl import JsonObject
from treadle.tasks.context import Context
from treadle.tasks.models import LoadedModels
from treadle.tasks.rl.backends import policy_sampler


class SampleReplies:
    """Decodes greedily from the very tokens that precede an example's first scored reply."""

    def __init__(self, context: Context, models: LoadedModels, options: EvalOptions) -> None:
        stops = stop_tokens(models.engine.models[POLICY].model, context.tokenizer)
        self._sampling = Sampling(max_new_tokens=options.max_new_tokens, temperature=0.0, stop_tokens=stops)
        self._sampler = policy_sampler(context, models)
        self._decode = Decoder(context.tokenizer, stops)
        self._count = options.replies

    def __call__(self, examples: Sequence[Example]) -> list[JsonObject]:
        """Return a row for each of the first examples. Its `answer` is the data's reply, or a pair's chosen one."""
        examples = [example for example in examples if not example.is_document][: self._count]
        if not examples:
            return []
        requests = []
        answers = []
        for example in examples:
            prompt_tokens, answer_tokens = _split_at_first_reply(example.samples[0])
            requests.append(Request(prompt=prompt_tokens, seed=0))
            answers.append(answer_tokens)
        with self._sampler.ready():
            completions = self._sampler.sample(requests, self._sampling)

        rows = []
        for example, request, completion, answer_tokens in zip(examples, requests, completions, answers, strict=True):
            row = {
                "prompt_id": example.id,
                "prompt": self._decode(request.prompt, special=True),
                "text": self._decode(completion.tokens),
                "truncated": completion.truncated,
                "answer": self._decode(answer_tokens),
            }
            rows.append(row)
        return rows


def _split_at_first_reply(sample: Sample) -> tuple[list[int], list[int]]:
    """Return the tokens before the sample's first scored token, and the run of scored tokens that begins there."""
    start = int(sample.scored.argmax())
    length = len(list(takewhile(bool, sample.scored[start:])))
    return sample.tokens[:start].tolist(), sample.tokens[start : start + length].tolist()
