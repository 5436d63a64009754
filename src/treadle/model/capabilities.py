"""Which of treadle's fast paths give a model's own results. `probing/probe.py` finds out, for each on its own."""

from dataclasses import dataclass, replace

CACHE_GRAIN = 32  # tokens. Without packing, a shared prefix takes a pass of its own, which fewer would not pay for


@dataclass(frozen=True)
class Capabilities:
    packing: bool = True  # several samples in one row; without it, each has a stock forward pass of its own
    sharing: bool = True  # a common prefix is computed once; without packing, by way of the model's own cache
    chunks: bool = True  # a long sample is cut over several micro-batches
    head: bool = True  # the logits exist only a few rows at a time
    compiles: bool = True  # each layer has one attention and no recurrence, so it can be compiled whole
    why_not: str = ""  # of the first of packing, sharing and chunks that it lacks

    @property
    def grain(self) -> int:
        """Prefixes are shared this many tokens at a time, or with 0, not at all."""
        return self.sharing * (1 if self.packing else CACHE_GRAIN)

    def checkpointed(self) -> "Capabilities":
        """With activation checkpointing. A layer that ran again would write to the model's own cache again."""
        return replace(self, sharing=self.sharing and self.packing)

    @property
    def names(self) -> list[str]:
        return [name for name in ("packing", "sharing", "chunks") if getattr(self, name)]


ALL = Capabilities()
NONE = Capabilities(packing=False, sharing=False, chunks=False, head=False, compiles=False)
