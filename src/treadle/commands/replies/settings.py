"""Defines `ReplySettings`, which say how `treadle generate` samples a reply, and the seeds of its replies."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from treadle.errors import require
from treadle.inference.grammar import json_grammar, read_schema
from treadle.inference.requests import Sampling
from treadle.inference.schemas import Schema
from treadle.seeds import derive_seed


@dataclass(frozen=True, kw_only=True)
class ReplySettings:
    """The keywords that `Generator` takes both in its constructor and in each call."""

    max_new_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    frequency_penalty: float
    presence_penalty: float
    repetition_penalty: float
    schema: Schema | str | Path | None
    stop: Sequence[str]
    seed: int
    chat: bool
    system: str | None

    def sampling(self, stop_tokens: tuple[int, ...] = ()) -> Sampling:
        """Return the settings as the sampler takes them, or refuse a bad value."""
        stop_strings = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)
        return Sampling(
            max_new_tokens=self.max_new_tokens,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            repetition_penalty=self.repetition_penalty,
            stop_tokens=stop_tokens,
            stop_strings=stop_strings,
        )

    def grammar(self) -> str:
        """Return the grammar of the schema, which is empty without one."""
        if self.schema is None:
            return ""
        require(
            not self.stop, "A stop string could end a reply in the middle of its JSON, so --schema goes with no --stop."
        )
        return json_grammar(read_schema(self.schema, "--schema"))

    def seed_of(self, prompt_index: int, sample_index: int = 0) -> int:
        """Return the seed of one reply. The first prompt of a list gets the seed of a prompt alone."""
        if sample_index:
            return derive_seed(self.seed, "generate", prompt_index, sample_index)
        if prompt_index:
            return derive_seed(self.seed, "generate", prompt_index)
        return derive_seed(self.seed, "generate")
