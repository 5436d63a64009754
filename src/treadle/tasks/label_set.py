"""Finds a classifier's labels in its training data, and turns each row's label into a target for the loss."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor

from treadle.data.corpus import Corpus, TokenizedSource
from treadle.data.formats.columns import listed
from treadle.data.formats.labelled.label_cells import label_name
from treadle.data.sample import Example
from treadle.data.tokenized.views import TableExamples
from treadle.errors import InputError, require
from treadle.model.labels import ClassifierInput, Labels

logger = logging.getLogger(__name__)

_UNNAMED = re.compile(r"LABEL_(\d+)")  # `transformers` gives a label this name where its trainer gave it none
_NUMBER = re.compile(r"-?[0-9]{1,18}(?:\.[0-9]+)?")
_WORDS_FOR_NO_NUMBER = frozenset(["n/a", "na", "nan", "null", "inf", "?", "-"])
_SEPARATORS = ",;|"
_FEWEST_ROWS_TO_JUDGE = 20  # With fewer rows, it means little that most of them have a label of their own.


def labels_in_training_data(corpus: Corpus) -> Labels:
    """Return the labels of the training data. Those that it lists come first, in its order, and the others sorted."""
    counts = label_counts(corpus.train)
    declared = []
    for source in corpus.train:
        declared += source.findings.declared_labels
    names = tuple(dict.fromkeys([*declared, *sorted(counts, key=_sort_key)]))
    multiple = any(source.findings.has_label_lists for source in corpus.train)

    data = corpus.train[0].name
    require(
        len(counts) > 1,
        f"{data} has {_describe_few(list(counts))}, and a classifier needs two or more. "
        "If the labels are in another column, name it with --data.label_field.",
    )
    if not declared:
        _refuse_other_than_classes(counts, data, is_named=multiple or bool(corpus.config.options.label_field))
        _refuse_two_spellings(counts, data)
        _refuse_joined_labels(counts, data)
    options = corpus.config.options
    columns = corpus.train[0].findings.text_columns
    trained_input = ClassifierInput(columns=columns, system=options.system, max_length=options.max_length)
    return Labels(names=names, multiple=multiple, input=trained_input)


def label_counts(sources: Sequence[TokenizedSource]) -> Counter[str]:
    """Return how many rows of these sources have each label."""
    counts: Counter[str] = Counter()
    for source in sources:
        counts.update(source.findings.labels)
    return counts


def _sort_key(name: str) -> tuple[bool, float, str]:
    """Sort numbers by their value, so that the labels 0 to 11 get the ids 0 to 11."""
    if _NUMBER.fullmatch(name):
        return False, float(name), name
    return True, 0, name


def _describe_few(names: list[str]) -> str:
    return f"only the label {names[0]!r}" if names else "no label"


def _refuse_other_than_classes(counts: Counter[str], data: str, *, is_named: bool) -> None:
    """Refuse quantities, a word for a missing number, and a column of ids. `is_named` vouches for the column."""
    numbers = [name for name in counts if _NUMBER.fullmatch(name)]
    words = [name for name in counts if not _NUMBER.fullmatch(name)]
    fractions = [name for name in numbers if "." in name]
    if fractions and not words:
        raise InputError(
            f"The labels of {data} are numbers such as {fractions[0]}, and a classifier predicts classes, not "
            "quantities. Give each row the name of a class."
        )
    if len(numbers) > 1 and words and _WORDS_FOR_NO_NUMBER.issuperset(map(str.lower, words)):
        raise InputError(
            f"The labels of {data} are numbers, but {counts[words[0]]:,} of its rows have {words[0]!r}. Give those a "
            "label, or remove them."
        )
    rows = counts.total()
    if not is_named and rows >= _FEWEST_ROWS_TO_JUDGE and len(counts) > rows / 2:
        raise InputError(
            f"The {rows:,} rows of {data} have {len(counts):,} different labels, such as {next(iter(counts))[:60]!r}, "
            "so that column may hold something else. Name the labels' column with --data.label_field."
        )


def _refuse_two_spellings(counts: Counter[str], data: str) -> None:
    """Refuse two labels that differ only in their case, in the width of their letters, or by a full stop."""
    first_spellings: dict[str, str] = {}
    for name in counts:
        if len(name) == 1 and name.isalpha():  # Where the classes are letters, `a` and `A` may well be two of them.
            continue
        plain = unicodedata.normalize("NFKC", name).casefold().removesuffix(".")
        first = first_spellings.setdefault(plain, name)
        require(
            first == name,
            f"{data} has the labels {first!r} and {name!r}, which look like one. Spell them alike, or rename one.",
        )


def _refuse_joined_labels(counts: Counter[str], data: str) -> None:
    """Refuse a label such as `a,b` where `a` and `b` are labels too, since such a row probably has both."""
    for name, separator in product(counts, _SEPARATORS):
        parts = [label_name(part) for part in name.split(separator)]
        require(
            len(parts) == 1 or not all(part in counts for part in parts),
            f"{data} has the label {name!r}, whose parts are labels too. If a row may have several labels, pass "
            f"--data.label_separator '{separator}'. Otherwise rename that label.",
        )


def warn_of_rare_labels(corpus: Corpus) -> None:
    """Warn of the labels that only one row of the training data has, since those are often slips."""
    rare = [name for name, count in label_counts(corpus.train).items() if count == 1]
    if rare:
        logger.warning("Only one training row has each of these labels, which may be a slip: %s.", _quoted(rare))


class LabelIds:
    """The id of each of a classifier's labels, by the name that the data has for it."""

    def __init__(self, labels: Labels) -> None:
        self._labels = labels
        self._by_name = {label_name(name): index for index, name in enumerate(labels.names)}
        # A classifier from elsewhere may call the data's `positive` POSITIVE, and the data's 1 LABEL_1.
        self._by_other_spelling = {}
        for name, index in self._by_name.items():
            unnamed = _UNNAMED.fullmatch(name)
            if unnamed:
                self._by_other_spelling[unnamed[1]] = index
            elif len(name) > 1:
                self._by_other_spelling[name.casefold()] = index

    def targets(self, examples: Sequence[Example]) -> Tensor:
        """Return each example's label id, or where it may have several labels, a row with 1 for each that it has."""
        ids = [[self._id_of(name) for name in _names_of(example)] for example in examples]
        if not self._labels.multiple:
            return torch.tensor([row[0] for row in ids], dtype=torch.long)
        targets = torch.zeros(len(examples), len(self._labels.names))
        for row, row_ids in zip(targets, ids, strict=True):
            row[row_ids] = 1
        return targets

    def check(self, corpus: Corpus, *, owner: str) -> None:
        """Refuse any row that the classifier could never get right. `owner` says whose the labels are."""
        problems = []
        for source in corpus.sources:
            examples = TableExamples(source.table)  # These include any share that is held out.
            unknown = {name for name in source.findings.labels if self._id_of(name) is None}
            if unknown:
                first = next(example for example in examples if unknown.intersection(_names_of(example)))
                problems.append(
                    f"{source.name} has labels that {owner} lacks: {_quoted(sorted(unknown))}. The first is in row "
                    f"{first.id + 1}. Fix or remove those rows. The known labels are {_quoted(self._labels.names)}."
                )
            if source.findings.has_label_lists and not self._labels.multiple:
                others = [example.id for example in examples if len(_names_of(example)) != 1]
                if others:
                    problems.append(
                        f"{source.name}, row {others[0] + 1}: the row has several labels or none, and {owner} has "
                        "exactly one for each row. Fix or remove such rows."
                    )
        require(not problems, "\n".join(problems))

    def _id_of(self, name: str) -> int | None:
        return self._by_name.get(name, self._by_other_spelling.get(name.casefold()))


def _names_of(example: Example) -> list[str]:
    label = example.columns["label"]
    return label if isinstance(label, list) else [label]


def _quoted(names: Sequence[str]) -> str:
    return listed([repr(name[:60]) for name in names])
