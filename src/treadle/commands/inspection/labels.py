"""Prints a classifier's labels, with how many rows have each, and refuses them as training would."""

from rich.console import Console

from treadle.commands.inspection.printing import print_heading, print_line
from treadle.data.corpus import Corpus
from treadle.tasks.label_set import LabelIds, label_counts, labels_in_training_data

_LABELS_SHOWN = 10  # of the commonest, and of the rarest


def print_labels(console: Console, corpus: Corpus) -> None:
    """Print the labels of the training data, or of the held-out data if there is none."""
    counts = label_counts(corpus.train or corpus.sources)
    heading = f"{len(counts):,} labels"
    if corpus.train:
        labels = labels_in_training_data(corpus)
        LabelIds(labels).check(corpus, owner="the training data")
        counts.update(dict.fromkeys(labels.names, 0))
        heading = f"{len(counts):,} labels, of which a row {'may have several' if labels.multiple else 'has one'}"
    print_heading(console, heading)
    lines = [f"  {count:>7,}  {name}" for name, count in counts.most_common()]
    hidden = len(lines) - 2 * _LABELS_SHOWN
    if hidden > 1:
        lines = [*lines[:_LABELS_SHOWN], f"  {'…':>7}  {hidden:,} more", *lines[-_LABELS_SHOWN:]]
    for line in lines:
        print_line(console, line)
