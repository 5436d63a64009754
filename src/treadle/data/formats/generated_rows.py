"""Names the columns of the rows that `treadle generate` writes for training, which it does with --samples or --reward.

Such a row is whole: its `prompt` has all that the model saw, with any system message, passage or options. The prompt
file's other columns come along as a record. They still reach reward functions, but never change what is trained.
"""

from collections.abc import Collection

from treadle.data.formats.fields import TEMPLATE_COLUMNS

_OF_A_REPLY = frozenset(["prompt_id", "prompt", "sample_index", "text"])
_OF_A_PAIR = frozenset(["prompt_id", "prompt", "chosen_index", "chosen", "rejected_index", "rejected"])
_FOR_TRAINING = _OF_A_REPLY | _OF_A_PAIR | {"truncated", "turns", "tools", "images", "label", "weight"}

# A column of the prompt file that has one of these names is written as `data/NAME`.
OWN_COLUMNS = _FOR_TRAINING | {"reward", "extras", "chosen_reward", "rejected_reward"}
# A task reads only these columns of such a row, and those that a flag names.
READ_COLUMNS = _FOR_TRAINING.union(TEMPLATE_COLUMNS)


def is_generated(names: Collection[str]) -> bool:
    """Return whether a row with these columns is one that `treadle generate` wrote for training."""
    return _OF_A_REPLY.issubset(names) or _OF_A_PAIR.issubset(names)
