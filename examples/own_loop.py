"""Use the engine in a loop of your own. It does only gradient accumulation, precision, clipping and the schedule."""

import torch
from torch import nn

import treadle

torch.manual_seed(0)
inputs = torch.randn(256, 8)
targets = inputs @ torch.randn(8, 1)
all_rows = torch.arange(256)


def split(rows):
    """Return micro-batches of 16 rows, each with the size of the whole batch."""
    return [(part, len(rows)) for part in rows.split(16)]


def forward_step(model, micro_batch):
    rows, batch_size = micro_batch
    predicted = model(inputs[rows].to(engine.device))
    wanted = targets[rows].to(engine.device)
    loss = (predicted - wanted).square().sum() / batch_size
    return treadle.Output(loss=loss, outputs=predicted, labels=wanted)


optim = treadle.OptimOptions(lr=0.1, schedule="linear", decay_steps=100)
engine = treadle.Engine(nn.Linear(8, 1), forward_step, split=split, optim=optim)

engine.train()
for _ in range(25):
    for batch in torch.randperm(256).split(64):
        engine.zero_grad()
        engine.run(batch)
        engine.step()

engine.eval()
totals = engine.run(all_rows, forward_only=True)
errors = torch.cat(totals.outputs) - torch.cat(totals.labels)
print(engine)
print(f"Largest error: {errors.abs().max():.3f}")
