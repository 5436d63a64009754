"""The engine alone, in a loop written by hand: accumulation, precision, clipping and the schedule, and nothing else."""

import torch
from torch import nn

import treadle

torch.manual_seed(0)
inputs = torch.randn(256, 8)
targets = inputs @ torch.randn(8, 1)
everything = torch.arange(256)


def split(rows):
    """Micro-batches of 16 rows, each with the size of the whole batch."""
    return [(part, len(rows)) for part in rows.split(16)]


def forward_step(model, micro_batch):
    rows, total = micro_batch
    predicted, wanted = model(inputs[rows].to(engine.device)), targets[rows].to(engine.device)
    return treadle.Output(loss=(predicted - wanted).square().sum() / total, outputs=predicted, labels=wanted)


optim = treadle.OptimOptions(lr=0.1, schedule="linear", decay_steps=100)
engine = treadle.Engine(nn.Linear(8, 1), forward_step, split=split, optim=optim)

engine.train()
for _ in range(25):
    for batch in torch.randperm(256).split(64):
        engine.zero_grad()
        engine.run(batch)
        engine.step()

engine.eval()
totals = engine.run(everything, forward_only=True)
print(engine)
print(f"Largest error: {(torch.cat(totals.outputs) - torch.cat(totals.labels)).abs().max():.3f}")
