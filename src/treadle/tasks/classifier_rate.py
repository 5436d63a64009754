"""The default learning rate of a classifier, which follows the model's size."""

from treadle.model.loading.source import ModelSource
from treadle.model.shape import shape_of

# This rate suits MiniLM-L6, whose layers are 384 wide and 6 deep.
_KNOWN_RATE = 2e-4
_KNOWN_SIZE = 384 * 6
_LOWEST_RATE = 1e-5  # This is a usual rate for decoders of billions of weights, and ten times it for their adapters.


def classifier_rate(source: ModelSource) -> float:
    """Return the peak rate for training all of the model's weights.

    Adam moves each weight by about the rate, so what a step does to the output grows with the width and the depth. The
    result is 5e-5 for BERT-base and about 2e-5 for BERT-large, which are among the rates that BERT's authors recommend.
    """
    shape = shape_of(source.config)
    size = max(shape.width * shape.layers, _KNOWN_SIZE)
    rate = max(_KNOWN_RATE * _KNOWN_SIZE / size, _LOWEST_RATE)
    return float(f"{rate:.1e}")  # Two digits are enough, and read better in the run's config.
