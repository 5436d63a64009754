"""The rule by which a row of logits becomes a token. Its noise depends only on the seed and the token's index.

A token wins an exponential race (the Gumbel-max trick), first among blocks of the vocabulary and then inside the
winning block. That takes 2 * sqrt(vocabulary) random numbers. Inverting the cumulative distribution would take one,
but the rounding that comes with another batch size moves every boundary there, and changes tokens far more often.

`runners/cuda/picking.py` is the same rule as a Triton kernel.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.errors import TreadleError
from treadle.inference.requests import Sampling
from treadle.inference.sampling.active_request import ActiveRequest

_FIRST_CANDIDATES = 128
_CANDIDATES_GROWTH = 16
_SHORTEST_TIME = 1e-30


def pick_tokens(logits: Tensor, requests: Sequence[ActiveRequest]) -> tuple[list[int], list[float]]:
    """Return each request's next token and its log-prob, from float32 logits of [requests, vocabulary].

    Each row follows its own request's settings. A new setting is a field of `Sampling`, and a step here.
    """
    rows_by_settings = defaultdict(list)
    for row, request in enumerate(requests):
        sampling = request.sampling
        rows_by_settings[sampling.temperature, sampling.top_k, sampling.top_p].append(row)
    if len(rows_by_settings) == 1:
        return _pick_alike(logits, requests)

    tokens = [0] * len(requests)
    logprobs = [0.0] * len(requests)
    for rows in rows_by_settings.values():
        their_tokens, their_logprobs = _pick_alike(logits[rows], [requests[row] for row in rows])
        for row, token, logprob in zip(rows, their_tokens, their_logprobs, strict=True):
            tokens[row] = token
            logprobs[row] = logprob
    return tokens, logprobs


def require_finite(logprobs: Sequence[float]) -> None:
    if not all(map(math.isfinite, logprobs)):
        raise TreadleError(
            "The model's logits are not finite, so nothing can be sampled. If training diverged, lower --optim.lr; "
            "in float16, try --precision bfloat16 or float32."
        )


def cut_unlikely(probs: Tensor, sampling: Sampling) -> Tensor:
    """Zero the probabilities that top-k and then top-p leave out. Tokens that tie with the last one kept stay too."""
    vocabulary = probs.shape[1]
    if 0 < sampling.top_k < vocabulary:
        best = probs.topk(sampling.top_k).values
        wanted_mass = sampling.top_p * best.sum(-1, keepdim=True)
    elif sampling.top_p < 1:
        wanted_mass = sampling.top_p * probs.sum(-1, keepdim=True)
        best = _largest_that_hold(probs, wanted_mass)
    else:
        return probs

    if sampling.top_p < 1:
        falls_short = best.cumsum(-1)[:, :-1] < wanted_mass
        last_kept = best.gather(1, falls_short.count_nonzero(-1)[:, None])
    else:
        last_kept = best[:, -1:]
    return probs.masked_fill(probs < last_kept, 0.0)


def _pick_alike(logits: Tensor, requests: Sequence[ActiveRequest]) -> tuple[list[int], list[float]]:
    """Pick tokens for requests that have the same temperature, top-k and top-p."""
    sampling = requests[0].sampling
    if sampling.temperature not in (0, 1):
        logits = logits / sampling.temperature
    probs = logits.softmax(-1)
    if sampling.temperature == 0:
        tokens = logits.argmax(-1)
    else:
        tokens = _race(cut_unlikely(probs, sampling), requests)
    logprobs = probs.gather(1, tokens[:, None])[:, 0].log().tolist()
    require_finite(logprobs)
    return tokens.tolist(), logprobs


def _largest_that_hold(probs: Tensor, mass: Tensor) -> Tensor:
    """Return enough of each row's largest probabilities, in descending order, to add up to its `mass`.

    Sorting the whole vocabulary is slow, and a few tokens nearly always hold the mass.
    """
    vocabulary = probs.shape[1]
    count = min(_FIRST_CANDIDATES, vocabulary)
    best = probs.topk(count).values
    while count < vocabulary and (best.sum(-1, keepdim=True) < mass).any():
        count = min(_CANDIDATES_GROWTH * count, vocabulary)
        best = probs.topk(count).values
    return best


def _race(weights: Tensor, requests: Sequence[ActiveRequest]) -> Tensor:
    """Return a token for each row, with chances in proportion to the row's weights."""
    rows, vocabulary = weights.shape
    block_size = 1 << (vocabulary.bit_length() // 2)
    if vocabulary % block_size:
        weights = F.pad(weights, (0, -vocabulary % block_size))
    blocks = weights.view(rows, -1, block_size)
    block_count = blocks.shape[1]

    times = _exponential_noise(requests, block_count + block_size).to(weights.device)
    winning_block = (blocks.sum(-1) / times[:, :block_count]).argmax(-1)
    winning_weights = blocks[torch.arange(rows, device=weights.device), winning_block]
    place_in_block = (winning_weights / times[:, block_count:]).argmax(-1)
    tokens = winning_block * block_size + place_in_block
    return tokens.clamp(max=vocabulary - 1)  # Only NaN weights can point into the padding.


def _exponential_noise(requests: Sequence[ActiveRequest], count: int) -> Tensor:
    noise = []
    for request in requests:
        generator = np.random.default_rng((len(request.tokens), request.seed % 2**64))
        noise.append(generator.standard_exponential(count))
    return torch.from_numpy(np.stack(noise).clip(min=_SHORTEST_TIME).astype(np.float32))
