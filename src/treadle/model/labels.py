"""The labels of a sequence classifier and what it reads, and where a `transformers` config keeps them."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_ONE_LABEL = "single_label_classification"
_SEVERAL_LABELS = "multi_label_classification"
_INPUT_KEY = "treadle_input"


@dataclass(frozen=True, kw_only=True)
class ClassifierInput:
    """How training made a classifier's input from a row."""

    columns: list[str]  # The last is the second text of a pair, and all the others together are its first.
    system: str | None  # --data.system
    max_length: int | None  # --data.max_length


@dataclass(frozen=True)
class Labels:
    """What a classifier's logits stand for. It has two or more, since a head with one output is a reward model's."""

    names: tuple[str, ...]  # in the order of the logits
    multiple: bool = False  # whether a text may have any number of them, and not exactly one
    input: ClassifierInput | None = field(default=None, compare=False)  # what they label, if treadle trained the model

    def write_into(self, config: PreTrainedConfig) -> None:
        """Make a model's config name these labels, as a `pipeline` reads them."""
        config.id2label = dict(enumerate(self.names))
        config.label2id = {name: number for number, name in enumerate(self.names)}
        config.problem_type = _SEVERAL_LABELS if self.multiple else _ONE_LABEL
        if self.input:
            setattr(config, _INPUT_KEY, asdict(self.input))


def labels_in(config: PreTrainedConfig) -> Labels | None:
    """Return the labels in the config of a `...ForSequenceClassification`, or None if it is a reward model."""
    if config.num_labels < 2:
        return None
    names = tuple(str(name) for _, name in sorted(config.id2label.items()))
    recorded = getattr(config, _INPUT_KEY, None)
    trained_input = ClassifierInput(**recorded) if recorded else None
    return Labels(names, multiple=config.problem_type == _SEVERAL_LABELS, input=trained_input)
