"""Builds `LogProbModel`s with chosen paths, whatever the device would choose."""

from treadle.model.attention.flex import Flex
from treadle.model.attention.flex_probe import probe_flex
from treadle.model.compiled.layers import compile_layers
from treadle.model.forward.capabilities import ALL
from treadle.model.forward.logprob_model import LogProbModel
from treadle.model.forward.paths import ModelPaths, Placement
from treadle.model.head.chunked import part_rows
from treadle.model.head.softmax import CompiledSoftmax
from treadle.model.shape import shape_of


def logprob_model(model, capabilities=ALL, *, flex=False, compiled=False, placement=None, **settings):
    """`flex` and `compiled` give the model a GPU's paths. The other `settings` are those of `LogProbModel`."""
    shape = shape_of(model.config)
    paths = ModelPaths(
        capabilities=capabilities,
        flex=Flex(model.device, shape.window, probe_flex) if flex else None,
        compiled_layers=compile_layers(model) if compiled and capabilities.compiles else None,
        compiled_softmax=CompiledSoftmax(part_rows(model.device, shape.vocabulary)) if compiled else None,
        placement=placement or Placement(),
    )
    return LogProbModel(model, paths, **settings)
