"""Says which of treadle's fast paths give a model's own results. A probe at start-up tries each on its own.

A model that cannot be packed takes the *stock path*: its own forward pass runs on one sample at a time.
"""

from dataclasses import dataclass, replace

from treadle.model.forward.pooling import Pooling

# On the stock path a shared prefix takes a forward pass of its own, which fewer tokens than this would not pay for.
STOCK_PREFIX_BLOCK = 32


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    packing: bool = True  # Several samples can share one row.
    sharing: bool = True  # A common prefix is computed once. On the stock path, the model's own cache holds it.
    chunks: bool = True  # A long sample can be cut over several micro-batches.
    head: bool = True  # The logits need to exist for only a few rows at a time.
    compiles: bool = True  # Each layer has one attention and no recurrence, so it can be compiled whole.
    fuses: bool = True  # The fused forms of its norms, MLPs and adapters can be used.
    causal: bool = True  # No token's logits depend on later tokens. Only a model on the stock path can lack this.
    why_not: str = ""  # why the model lacks packing, sharing or chunks, whichever is the first that it lacks
    pooling: Pooling | None = None  # how a packed row reaches the head of an encoder

    @property
    def prefix_block_size(self) -> int:
        """A shared prefix is a multiple of this many tokens. With 0, no prefix is shared."""
        if not self.sharing:
            return 0
        return 1 if self.packing else STOCK_PREFIX_BLOCK

    def checkpointed(self) -> "Capabilities":
        """Return what is left under activation checkpointing.

        The stock path loses sharing, since a layer that runs a second time would write to the model's cache again.
        """
        return replace(self, sharing=self.sharing and self.packing)

    @property
    def names(self) -> list[str]:
        """The names of the capabilities that users are told of."""
        return [name for name in ("packing", "sharing", "chunks") if getattr(self, name)]


ALL = Capabilities()
NONE = Capabilities(packing=False, sharing=False, chunks=False, head=False, compiles=False)
# In an encoder every token depends on the whole sample, so none can share a prefix or be cut into chunks.
STOCK_ENCODER = replace(NONE, head=True)
