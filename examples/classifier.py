"""Train a text classifier, which is a new head on a frozen encoder, and judge it by F1.

python examples/classifier.py [ENCODER] [OUT]

This shows `treadle.fit` with a module and a metric of your own. To train a classifier on a file of labelled texts,
`treadle classify` needs no code: see docs/guides/classifier.md.
"""

import sys

import torch
from torch import nn
from transformers import AutoModel, AutoTokenizer

import treadle

ENCODER = sys.argv[1] if len(sys.argv) > 1 else "sentence-transformers/all-MiniLM-L6-v2"
OUT = sys.argv[2] if len(sys.argv) > 2 else "runs/classifier"
tokenizer = AutoTokenizer.from_pretrained(ENCODER)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = AutoModel.from_pretrained(ENCODER).requires_grad_(False)
        self.head = nn.Linear(self.encoder.config.hidden_size, 2)

    def forward(self, batch):
        mask = batch["attention_mask"]
        hidden = self.encoder(input_ids=batch["input_ids"], attention_mask=mask).last_hidden_state
        mean_hidden = (hidden * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True)
        return self.head(mean_hidden)


def reviews(*things):
    """Return six reviews of each thing, as pairs of a text and a label. The label 1 means that it was liked."""
    labels = {"awful": 0, "dull": 0, "a waste": 0, "great": 1, "superb": 1, "a joy": 1}
    examples = []
    for thing in things:
        for verdict, label in labels.items():
            examples.append((f"The {thing} was {verdict}.", label))
    return examples


def collate(examples):
    texts = [text for text, _ in examples]
    labels = [label for _, label in examples]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    return {**inputs, "labels": torch.tensor(labels)}


def forward_step(model, batch):
    return nn.functional.cross_entropy(model(batch), batch["labels"])


def eval_step(model, batch):
    return {"predicted": model(batch).argmax(-1), "labels": batch["labels"]}


def f1(gathered):
    """Return the F1 of the whole held-out set, because F1 cannot be averaged over batches."""
    predicted = gathered["predicted"]
    labels = gathered["labels"]
    true_positives = (predicted * labels).sum()
    return {"f1": 2 * true_positives / (predicted.sum() + labels.sum())}


result = treadle.fit(
    Classifier,
    reviews("film", "book", "meal", "hotel", "play", "trip"),
    forward_step,
    treadle.Fit(out=OUT, epochs=20, optim=treadle.OptimOptions(lr=0.05)),
    valid=reviews("show", "song"),
    collate=collate,
    eval_step=eval_step,
    reduce_metrics=f1,
)
print(f"F1 on held-out reviews: {result.metrics['eval/f1']:.2f}")
