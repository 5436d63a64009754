"""The rollout backend that samples in the trainer's own ranks: each takes a share, on a whole copy of the policy."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

from treadle.engine.engine import Engine
from treadle.engine.hardware import out_of_memory
from treadle.errors import TreadleError
from treadle.inference.native.sampler import NativeSampler
from treadle.inference.sampler import Completion, Request, Sampling
from treadle.inference.sync import sampling_weights
from treadle.model.backbone import Model
from treadle.rollout.backends.backend import RolloutBackend, Wait
from treadle.rollout.backends.rounds import Rounds
from treadle.rollout.background import BackgroundLoop
from treadle.rollout.envs.dialogue import Playable, Transcript

_PATIENCE_SECONDS = 0.05


@dataclass
class InProcessBackend(RolloutBackend):
    """Samples all dialogues one turn at a time."""

    engine: Engine
    name: str
    sampler: NativeSampler  # of the engine's own model; or where that is sharded, of `weightless`
    weightless: Model | None
    background: BackgroundLoop
    onload: Callable[[], None]  # brings the policy to the device, where models are offloaded
    multi_turn: bool = False
    lockstep: bool = True  # false for agents, which may ask at any time, or never

    def start(self, groups: Sequence[Sequence[Playable]], sampling: Sampling) -> Wait:
        return partial(self._run, [dialogue for group in groups for dialogue in group], sampling)

    def _run(
        self, dialogues: list[Playable], sampling: Sampling, meanwhile: Callable[[], None] = lambda: None
    ) -> list[Transcript]:
        ranks, rounds = self.engine.mesh.ranks, Rounds(dialogues, None if self.lockstep else _PATIENCE_SECONDS)

        def interrupted() -> bool:
            meanwhile()
            return False

        def next_round(replies: Sequence[Completion]) -> list[Request]:
            coming = self.background.start(rounds.next(replies))
            return (self.background.results([coming], interrupted) or [[]])[0]

        if requests := ranks.decide(partial(next_round, [])):
            self.onload()
            with self._gathered(), self.sampler.retaining() if self.multi_turn else nullcontext():
                while requests:
                    requests = ranks.decide(partial(next_round, self._sample(requests, sampling)))
        return ranks.decide(rounds.transcripts)

    def _sample(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        ranks = self.engine.mesh.ranks
        with self.engine.autocast():
            parts = ranks.each(partial(self.sampler.sample, ranks.share_of(requests), sampling))
        return [completion for part in parts for completion in part]

    @contextmanager
    def _gathered(self) -> Iterator[None]:
        """Lend the weightless copy the whole weights of a sharded policy."""
        if self.weightless is None:
            yield
            return
        try:
            with self.engine.timers("sync"):
                for key, weight in sampling_weights(self.engine, self.name):
                    self.weightless.get_parameter(key).data = weight
            yield
        except RuntimeError as error:
            if out_of_memory(error):
                raise TreadleError(
                    "A whole copy of the policy does not fit beside its shards. "
                    "Sample elsewhere, with --rollout.workers or --rollout.backend vllm."
                ) from None
            raise
        finally:
            for weight in self.weightless.parameters():
                weight.data = weight.new_empty(0)

    def cancel(self) -> None:
        self.background.cancel()
