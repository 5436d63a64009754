"""The record of how one model runs: the fast paths that it takes, and how it is spread over the ranks."""

from dataclasses import dataclass, field

from treadle.model.attention.flex import Flex
from treadle.model.compiler import Compiled
from treadle.model.forward.capabilities import ALL, Capabilities
from treadle.model.head.softmax import CompiledSoftmax
from treadle.model.head.vocabulary_split import VocabularySplit
from treadle.model.images.vision import Vision
from treadle.model.parallel.context import TokenSplit
from treadle.model.parallel.stages import Stages


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Says which part of a model and of a micro-batch this rank has. By default it has all of both."""

    tokens: TokenSplit = field(default_factory=TokenSplit)  # under context parallelism
    stages: Stages | None = None  # under pipeline parallelism
    vocabulary: VocabularySplit | None = None  # under tensor parallelism
    sharded: bool = False  # whether FSDP holds the weights
    # Where memory allows, FSDP leaves these whole between micro-batches, so that they travel once in a step.
    keeps_gradients: bool = False
    keeps_weights: bool = False

    def has_head(self, stage: int) -> bool:
        """Return whether this pipeline stage ends in the output head."""
        return self.stages is None or stage == self.stages.count - 1


@dataclass(frozen=True, kw_only=True)
class ModelPaths:
    """The choices that `prepare_model` has made for a model. The defaults suit a usual text model on a CPU."""

    capabilities: Capabilities = ALL
    vision: Vision | None = None  # if the model takes images
    flex: Flex | None = None  # FlexAttention, on a GPU
    compiled_layers: Compiled | None = None  # whole layers, or else their MLPs and norms
    compiled_softmax: CompiledSoftmax | None = None  # in the output head, on a GPU
    replays_routing: bool = False  # whether each token goes to the experts that it had when it was sampled
    placement: Placement = Placement()

    @property
    def compiled_code(self) -> list[Compiled]:
        """The compiled code without which a pass needs more memory."""
        code = []
        if self.compiled_softmax:
            code.append(self.compiled_softmax.compiled)
        if self.compiled_layers:
            code.append(self.compiled_layers)
        return code
