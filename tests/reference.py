"""The plain way: one sample at a time through the stock model."""

import numpy as np
import torch

from treadle.data.sample import Example, Sample


def logprobs(model, sample, temperature=1.0):
    """Log-probs of a sample's scored tokens."""
    tokens = torch.as_tensor(sample.tokens)
    table = (model(tokens[None]).logits[0, :-1] / temperature).log_softmax(-1)
    return table.gather(1, tokens[1:, None])[:, 0][torch.as_tensor(sample.scored[1:])]


def gradient(model, loss=None):
    """The flat gradient of `loss`, or else the one that is there. Clears it."""
    if loss is not None:
        loss.backward()
    trained = [p for p in model.parameters() if p.requires_grad]
    flat = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad.to_dense()).flatten() for p in trained])
    flat.tensor_sizes = [p.numel() for p in trained]  # for `relative_error`
    model.zero_grad()
    return flat


def relative_error(ours, theirs):
    """Return the relative error of the whole, or between gradients that of the worst tensor if it is larger.

    A gradient may be zero but for rounding, so no tensor counts as smaller than a hundredth of the largest.
    """
    assert theirs.norm() > 0
    sizes = getattr(theirs, "tensor_sizes", None) or getattr(ours, "tensor_sizes", len(theirs))
    differences = torch.stack([part.norm() for part in (ours - theirs).split(sizes)])
    norms = torch.stack([part.norm() for part in theirs.split(sizes)])
    of_each_tensor = differences / norms.clamp(min=norms.max() / 100)
    return torch.maximum(of_each_tensor.max(), differences.norm() / norms.norm()).item()


def sample(prompt, reply):
    tokens = np.array([*prompt, *reply], dtype=np.int64)
    return Sample(tokens, np.arange(len(tokens)) >= len(prompt))


def chats(seed=0):
    """Unequal lengths, two levels of shared prefix, a duplicate, a stranger, and a gap in the scored tokens."""
    random = np.random.default_rng(seed)

    def words(count):
        return random.integers(0, 256, count).tolist()

    system, question = words(9), words(6)
    samples = [sample(system + question, words(count)) for count in (1, 7, 22)]
    samples += [samples[1], sample(system + words(3), words(12)), sample(words(1), words(15))]
    samples[2].scored[20:26] = False
    return [Example(number, (one,)) for number, one in enumerate(samples)]
