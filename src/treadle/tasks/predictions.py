"""Turns a classifier's logits into its labels, and measures those against the right ones."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from treadle.model.labels import Labels


@dataclass(frozen=True)
class Predictions:
    """A classifier's answers for some rows. A *mask* has a row for each of them, and a boolean for each label."""

    labels: Labels
    logits: Tensor  # [rows, labels]

    def probabilities(self) -> Tensor:
        """Return each label's probability. Where a row may have several labels, they need not sum to 1."""
        if self.labels.multiple:
            return self.logits.sigmoid()
        return self.logits.softmax(dim=1)

    def mask(self) -> Tensor:
        """Return the mask of the likeliest label, or of each label that is likelier than not."""
        if self.labels.multiple:
            return self.logits > 0
        return self.mask_of(self.logits.argmax(dim=1))

    def mask_of(self, targets: Tensor) -> Tensor:
        """Return the mask of these targets of the loss."""
        if self.labels.multiple:
            return targets.bool()
        return targets[:, None] == torch.arange(len(self.labels.names), device=targets.device)

    def names(self, mask: Tensor) -> list[str] | list[list[str]]:
        """Return each row's label in a mask, or its list of labels where it may have several."""
        lists: list[list[str]] = [[] for _ in mask]
        for row, label_id in mask.nonzero().tolist():
            lists[row].append(self.labels.names[label_id])
        if self.labels.multiple:
            return lists
        return [names[0] for names in lists]

    def losses(self, targets: Tensor) -> Tensor:
        """Return each row's cross-entropy. With several labels, that is the mean of their binary cross-entropies."""
        if self.labels.multiple:
            return nn.functional.binary_cross_entropy_with_logits(self.logits, targets, reduction="none").mean(dim=1)
        return nn.functional.cross_entropy(self.logits, targets, reduction="none")

    def are_right(self, targets: Tensor) -> Tensor:
        """Return for each row whether the predicted labels are exactly the right ones."""
        return (self.mask() == self.mask_of(targets)).all(dim=1)

    def macro_f1(self, targets: Tensor) -> float:
        """Return the mean F1 of the labels that occur among the right or the predicted ones, as scikit-learn does."""
        predicted = self.mask()
        right = self.mask_of(targets)
        true_positives = (predicted & right).sum(dim=0).double()
        occurrences = predicted.sum(dim=0) + right.sum(dim=0)
        occurs = occurrences > 0
        if not occurs.any():  # No row has a label, and the classifier has said so.
            return 1.0
        return (2 * true_positives[occurs] / occurrences[occurs]).mean().item()
