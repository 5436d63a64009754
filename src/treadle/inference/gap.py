"""Checks that a server's log-probs are the trainer's, as far as two implementations can agree."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from treadle.data.sample import Example, Sample
from treadle.engine.engine import Engine
from treadle.errors import TreadleError
from treadle.inference.requests import Completion, Request, Sampling
from treadle.loop.callback import Callback
from treadle.model.forward.micro_batcher import read_scores

_TRIAL_SAMPLES = 4
_TRIAL_TOKENS = 16
_SYNCS_BETWEEN_TRIALS = 20
_MAX_GROWTH = 10


class GapCheck(Callback):
    """Stops a run if the mean gap between the server's log-probs and the trainer's is too large.

    That is a gap above `max_gap`, or far above the gap after the first weight sync. It is measured on a few samples
    of `prompt` after each of the `first_syncs`, and now and then after later ones. `name` is the policy's in `engine`.
    """

    def __init__(
        self, engine: Engine, name: str, sampling: Sampling, prompt: list[int], max_gap: float, first_syncs: int
    ) -> None:
        self._engine = engine
        self._name = name
        self._sampling = replace(sampling, max_new_tokens=_TRIAL_TOKENS, stop_strings=())
        self._prompt = prompt
        self._max_gap = max_gap
        self._first_syncs = first_syncs
        self._syncs = 0
        self._last_logged_gap = 0.0
        self._first_gap: float | None = None  # It is put down to rounding.

    def on_row(self, row: dict[str, Any]) -> None:
        self._last_logged_gap = row.get("logprob_gap", self._last_logged_gap)

    def check_last_step(self) -> None:
        """Check the gap that the last training step has logged for its own rollouts."""
        self._engine.mesh.ranks.run_on_first(partial(self._check, self._last_logged_gap))

    def after_sync(self, sample: Callable[[Sequence[Request], Sampling], list[Completion]]) -> None:
        """Measure and check the gap, if that is due. `sample` samples from the server."""
        self._syncs += 1
        if self._syncs > self._first_syncs and self._syncs % _SYNCS_BETWEEN_TRIALS != 0:
            return
        replies = sample([Request(self._prompt, seed) for seed in range(_TRIAL_SAMPLES)], self._sampling)
        gap = self._mean_gap(replies)
        self._engine.mesh.ranks.run_on_first(partial(self._check, gap))
        if self._first_gap is None:
            self._first_gap = gap

    def _mean_gap(self, replies: Sequence[Completion]) -> float:
        examples = []
        server_logprobs = []
        for reply in replies:
            tokens = np.array(self._prompt + reply.tokens, dtype=np.int64)
            is_reply = np.arange(len(tokens)) >= len(self._prompt)
            examples.append(Example(0, (Sample(tokens, is_reply),)))
            server_logprobs += reply.logprobs
        trainer_logprobs = read_scores(self._engine, self._name, examples)
        return (trainer_logprobs - torch.tensor(server_logprobs)).abs().mean().item()

    def _check(self, gap: float) -> None:
        if math.isnan(gap) or gap > self._max_gap:
            raise TreadleError(
                f"With the same weights, the server's log-probs differ from the trainer's by {gap:.3g} a token, and "
                f"--rollout.max_gap is {self._max_gap:g}. Training on them would push the policy the wrong way. Check "
                "that the server runs this model, unquantized, with the flags in docs/reference/vllm.md, and that it "
                "can read the run's folder. If the gap is only rounding, raise the bound and set "
                "--rollout.correction_cap."
            )
        if self._first_gap is not None and gap > max(_MAX_GROWTH * self._first_gap, self._max_gap / 100):
            raise TreadleError(
                f"The server's log-probs differed from the trainer's by {self._first_gap:.2g} a token after the first "
                f"sync, and now by {gap:.2g}. It is not taking all of the new weights. Restart it with the flags in "
                f"docs/reference/vllm.md. If the gap is only rounding, pass --rollout.max_gap {200 * gap:.2g}."
            )
