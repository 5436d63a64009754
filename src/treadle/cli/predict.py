"""Runs `treadle predict`, which labels a file with a classifier, or scores it with a reward model."""

from collections.abc import Sequence

import treadle
from treadle.cli.libraries import quieten_libraries
from treadle.cli.parsing import Parser
from treadle.cli.shared_flags import add_data_flags, add_device, add_model, add_precision, refuse_unknown_data_flags
from treadle.commands.predict.options import DATA_FLAGS
from treadle.data.options import DataOptions


def predict(arguments: Sequence[str]) -> None:
    """Run `treadle predict`, and print the path of its result."""
    parser = Parser("predict", description="Write a classifier's label, or a reward model's score, for each row.")
    add_model(parser)
    parser.add_argument(
        "--data",
        required=True,
        help="Read the rows of this file or hub data set, or a text file with a text on each line.",
    )
    parser.add_argument("--to", required=True, help="Write a line for each row, in order, into this JSON Lines file.")
    add_device(parser)
    add_precision(parser)
    add_data_flags(parser, DATA_FLAGS)
    refuse_unknown_data_flags(parser, arguments, DATA_FLAGS)
    flags = parser.parse(arguments)
    data_options = DataOptions(**{name: flags[name] for name in DATA_FLAGS})
    quieten_libraries()
    path = treadle.predict(
        flags.model, flags.data, flags.to, device=flags.device, precision=flags.precision, data_options=data_options
    )
    print(path)
