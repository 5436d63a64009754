"""Sampling in the trainer's own ranks: each takes a share of the requests, on a whole copy of the policy."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from treadle.engine.engine import Engine
from treadle.engine.hardware import out_of_memory
from treadle.errors import TreadleError
from treadle.model.backbone import Model
from treadle.rollout.sampler import Completion, Request, Sampler, Sampling


class InProcess:
    """A `Sampler`. `inner` samples from the engine's own model; or where that is split, from `copy`."""

    def __init__(
        self, engine: Engine, name: str, inner: Sampler, copy: Model | None, make_room: Callable[[], None]
    ) -> None:
        self._engine, self._name, self._inner, self._copy, self._make_room = engine, name, inner, copy, make_room
        if copy is not None:
            _empty(copy)
            copy.to(engine.device)

    def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        ranks = self._engine.mesh.ranks
        self._make_room()
        with self._gathered(), self._engine.autocast(), torch.compiler.set_stance("force_eager"):
            parts = ranks.each(lambda: self._inner.sample(ranks.share_of(requests), sampling))
        return [completion for part in parts for completion in part]

    @contextmanager
    def _gathered(self) -> Iterator[None]:
        if self._copy is None:
            yield
            return
        try:
            with self._engine.timers("sync"):
                for key, weight in self._engine.whole_weights(self._name):
                    narrow = weight.to(self._engine.dtype) if weight.ndim > 1 else weight
                    self._copy.get_parameter(key.removeprefix("model.")).data = narrow
            yield
        except RuntimeError as error:
            if out_of_memory(error):
                raise TreadleError(
                    "A whole copy of the policy does not fit beside its shards. "
                    "Sample elsewhere, with --rollout.workers or --rollout.backend vllm."
                ) from None
            raise
        finally:
            _empty(self._copy)


def _empty(model: Model) -> None:
    for weight in model.parameters():
        weight.data = weight.new_empty(0)
