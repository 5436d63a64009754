"""The clipped policy loss that GRPO and PPO share."""

from dataclasses import dataclass

import torch
from torch import Tensor

from treadle.model.objective import Scores, TokenBatch, Unit


@dataclass(frozen=True, kw_only=True)
class ClippedPolicyLoss:
    """Computes the sum over tokens of weight * (-correction * min(ratio * A, clip(ratio) * A) + kl_weight * KL).

    It reads the columns `advantage` (A), `weight`, `sampled` (the sampler's log-probs) and, for the KL, `reference`.

    Without a `correction_cap`, the ratio is the policy's to the sampler's, and the correction is 1. With one, the ratio
    is to the policy as the episode began, and the correction is that policy's ratio to the sampler, up to the cap.
    """

    clip_low: float
    clip_high: float
    correction_cap: float | None = None
    kl_weight: float = 0.0
    unit: Unit = "token"  # With "sample", all of a sample's tokens get the geometric mean of their ratios, as in GSPO.
    cispo: bool = False  # CISPO's first term is clip(ratio) * A * log-prob, with no gradient through the ratio.

    def loss(self, scores: Scores, batch: TokenBatch) -> tuple[Tensor, dict[str, Tensor]]:
        logprobs = scores.values  # [tokens]
        columns = {name: column[scores.index] for name, column in batch.columns.items()}
        sampled_logprobs = columns["sampled"]
        old_logprobs = sampled_logprobs
        if self.correction_cap is not None:
            # Without the column, the weights have not moved since the episode began.
            old_logprobs = columns.get("proximal", logprobs.detach())

        log_ratio = logprobs - old_logprobs
        if self.unit == "sample":
            log_ratio = _mean_over_sample(log_ratio, scores)
        losses, is_clipped = self._clipped_losses(logprobs, ratio=log_ratio.exp(), advantage=columns["advantage"])
        if self.correction_cap is not None:
            correction = (old_logprobs - sampled_logprobs).exp().clamp(max=self.correction_cap)
            losses = losses * correction

        token_metrics = {"clipped": is_clipped}
        if scores.entropy is not None:
            token_metrics["entropy"] = scores.entropy
        if self.kl_weight:
            # This estimate is never negative: exp(d) - d - 1, for d = log(reference / policy).
            difference = columns["reference"] - logprobs
            kl = difference.expm1() - difference
            losses = losses + self.kl_weight * kl
            token_metrics["kl"] = kl

        metrics = {name: values.detach().sum() / batch.token_count for name, values in token_metrics.items()}
        if "gap_weight" in columns:
            gaps = (logprobs.detach() - sampled_logprobs).abs()
            metrics["logprob_gap"] = (gaps * columns["gap_weight"]).sum()
        return (losses * columns["weight"]).sum(), metrics

    def _clipped_losses(self, logprobs: Tensor, *, ratio: Tensor, advantage: Tensor) -> tuple[Tensor, Tensor]:
        """Return each token's policy loss, and whether clipping has changed it."""
        unclipped = ratio * advantage
        clipped = ratio.clamp(1 - self.clip_low, 1 + self.clip_high) * advantage
        if self.cispo:
            return -clipped.detach() * logprobs, clipped != unclipped
        is_clipped = clipped < unclipped
        return -torch.where(is_clipped, clipped, unclipped), is_clipped


def _mean_over_sample(values: Tensor, scores: Scores) -> Tensor:
    """Return, for each token, the mean of `values` over the tokens of its sample."""
    samples, sums = scores.by_sample(values)
    _, lengths = scores.by_sample(torch.ones_like(values))
    means = sums / lengths
    return means[torch.searchsorted(samples, scores.sample)]


@dataclass(frozen=True)
class WithEntropyBonus:
    """Subtracts `weight` times each token's entropy, at the sampling temperature, from a policy loss."""

    policy_loss: ClippedPolicyLoss
    weight: float
    temperature: float

    @property
    def unit(self) -> Unit:
        return self.policy_loss.unit

    def from_logits(self, logits: Tensor, teacher: Tensor | None) -> Tensor:
        """Return the entropy of each row of logits."""
        logits = logits / self.temperature
        logprobs = logits - logits.logsumexp(-1, keepdim=True)
        return -(logprobs.exp() * logprobs).sum(-1)

    def loss(self, scores: Scores, batch: TokenBatch) -> tuple[Tensor, dict[str, Tensor]]:
        entropies = scores.from_logits
        assert entropies is not None
        loss, metrics = self.policy_loss.loss(scores, batch)
        token_weights = batch.columns["weight"][scores.index]
        bonus = self.weight * (entropies * token_weights).sum()
        return loss - bonus, metrics
