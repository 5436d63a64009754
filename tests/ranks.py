"""Many runs to one launch of some ranks."""

from dataclasses import replace

import torch

import treadle
from treadle.engine.launch import launch

import runs


def together(size, work):
    return launch(size, "cpu", 120, work)


def train_all(size, options):
    together(size, lambda: [treadle.train(each) for each in options] and None)


def with_layout(options, out, **parallel):
    return replace(options, out=out, parallel=treadle.ParallelOptions(**{"dp": 1} | parallel))


def flat(folder):
    """Each trained model's weights in the last checkpoint, as one vector."""
    return {
        name: torch.cat([weights[key].flatten() for key in sorted(weights)])
        for name, weights in runs.trained(folder).items()
    }
