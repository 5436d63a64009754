"""The labels of a sequence classifier, and where a `transformers` config keeps them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_ONE_LABEL = "single_label_classification"
_SEVERAL_LABELS = "multi_label_classification"


@dataclass(frozen=True)
class Labels:
    """What a classifier's logits stand for. It has two or more, since a head with one output is a reward model's."""

    names: tuple[str, ...]  # in the order of the logits
    multiple: bool = False  # whether a text may have any number of them, and not exactly one

    def write_into(self, config: PreTrainedConfig) -> None:
        """Make a model's config name these labels, as a `pipeline` reads them."""
        config.id2label = dict(enumerate(self.names))
        config.label2id = {name: number for number, name in enumerate(self.names)}
        config.problem_type = _SEVERAL_LABELS if self.multiple else _ONE_LABEL


def labels_in(config: PreTrainedConfig) -> Labels | None:
    """Return the labels in the config of a `...ForSequenceClassification`, or None if it is a reward model."""
    if config.num_labels < 2:
        return None
    names = tuple(str(name) for _, name in sorted(config.id2label.items()))
    return Labels(names, multiple=config.problem_type == _SEVERAL_LABELS)
