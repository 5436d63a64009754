"""Defines the plain loop that a run is compared with: the stock model, one whole sample at a time, with full logits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from treadle.data.images.reader import ImageReader
from treadle.data.sample import Sample, is_forced
from treadle.model.head.forbidden import FORBIDDEN_LOGIT
from treadle.model.images.vision import Vision
from treadle.model.loading.scalar_head import is_encoder, labels_of
from treadle.model.objective import Objective, Scores, TokenBatch
from treadle.model.recurrent.operations import without_libraries
from treadle.model.running import Routing, routed
from treadle.model.shape import shape_of
from treadle.tasks.sft import CrossEntropy

LOSS_SCALE = 1024.0  # in float16, this is large enough to prevent underflow and too small to cause an overflow


@dataclass(frozen=True)
class _SampleScores:
    """What an objective needs to know of one sample's scored tokens."""

    values: Tensor  # [tokens]; or [tokens, 2] with the result of `from_logits`; or a classifier's [1, labels]
    entropy: Tensor | None = None  # [tokens]


@dataclass(frozen=True, kw_only=True)
class PlainLoop:
    """A stock model of transformers, and the way in which a task reads its outputs."""

    model: PreTrainedModel
    dtype: torch.dtype = torch.float32  # matmuls run in this type, under autocast
    temperature: float | None = None  # this is set in RL, where the objective also gets entropies
    shift: int = 1  # a token is scored from the output so many positions before it, which is 0 for a reward model
    from_logits: Callable[[Tensor, Tensor | None], Tensor] | None = None  # the objective's method, if it has one
    teacher: "PlainLoop | None" = None  # its logits are the second argument of `from_logits`
    images: ImageReader | None = None

    @torch.no_grad()
    def all_values(self, samples: Sequence[Sample]) -> Tensor:
        """Return the log-probs of all the samples' scored tokens, or what a scalar head gives for them, on the CPU."""
        return torch.cat([self._score(sample).values for sample in samples]).cpu()

    def gradients(self, batch: TokenBatch, objective: Objective) -> dict[str, Tensor]:
        """Return the gradient of the whole batch's loss for each trained weight, on the CPU.

        The loss is first differentiated with respect to the log-probs. Each sample then runs again for its backward
        pass, so that only one sample's activations exist at a time.
        """
        with torch.no_grad():
            scores = [self._score(sample) for sample in batch.samples]
        values = torch.cat([score.values for score in scores]).requires_grad_()
        entropies = [score.entropy for score in scores if score.entropy is not None]
        entropy = torch.cat(entropies) if entropies else None
        loss = _batch_loss(objective, values, entropy, batch, has_from_logits=self.from_logits is not None)
        (values_gradient,) = torch.autograd.grad(loss, values)

        scale = LOSS_SCALE if self.dtype == torch.float16 else 1.0
        token_counts = [len(score.values) for score in scores]
        for sample, sample_gradient in zip(batch.samples, values_gradient.split(token_counts), strict=True):
            self._score(sample).values.backward(scale * sample_gradient)
        gradients = {}
        for name, weight in self.model.named_parameters():
            if weight.requires_grad:
                gradients[name] = gradient_of(weight).cpu() / scale
        self.model.zero_grad()
        return gradients

    def _score(self, sample: Sample) -> _SampleScores:
        outputs = self._forward(sample)
        if outputs.ndim == 1 or labels_of(self.model):  # these are a scalar head's numbers
            return _SampleScores(outputs)
        outputs = _under_grammar(outputs, sample)
        logits = outputs / (self.temperature or 1.0)
        logprobs = logits - logits.logsumexp(-1, keepdim=True)  # on a CPU, log_softmax's sum drifts by about 1e-4
        entropy = None
        if self.temperature is not None:
            entropy = torch.special.entr(logprobs.detach().exp()).sum(-1)
        targets = _scored_tokens(sample, logprobs.device)
        values = logprobs.gather(1, targets[:, None])[:, 0]
        if self.from_logits:
            teacher_logits = None
            if self.teacher:
                teacher_logits = _under_grammar(self.teacher._forward(sample), sample)
            forced = torch.tensor([is_forced(allowed) for allowed in sample.scored_allowed()], dtype=torch.bool)
            from_logits = self.from_logits(outputs, teacher_logits).masked_fill(forced.to(values.device), 0)
            values = torch.stack([values, from_logits], dim=1)
        return _SampleScores(values, entropy=entropy)

    def _forward(self, sample: Sample) -> Tensor:
        """Return for each scored token the logits that predict it, or the number that a scalar head gives it."""
        switch = shape_of(self.model.config).rotation_switch
        if switch is None:
            return self._one_pass(sample, len(sample.tokens))
        # Under LongRoPE, every output depends on the length. Training reads no token after the last one that it needs.
        last_scored = int(np.flatnonzero(sample.scored).max(initial=self.shift))
        outputs = self._one_pass(sample, last_scored - self.shift + 1)
        if self.temperature is None:
            return outputs
        as_sampled = self._one_pass(sample, switch)
        return torch.cat([as_sampled, outputs[len(as_sampled) :]])

    def _one_pass(self, sample: Sample, length: int) -> Tensor:
        """Return what `_forward` does, for the outputs that the sample's first `length` tokens give."""
        model = self.model
        tokens = torch.tensor(sample.tokens[:length], device=model.device)
        positions = torch.tensor(np.flatnonzero(sample.scored), device=model.device) - self.shift
        positions = positions[positions < length]
        with self._autocast(), routed(self._routing(sample)), without_libraries():
            if is_encoder(model):
                inputs = {"input_ids": tokens[None]}
                if sample.token_types is not None:
                    inputs["token_type_ids"] = torch.tensor(sample.token_types, device=model.device)[None]
                return model(**inputs).logits.float()
            if hasattr(model, "score"):
                hidden = model.base_model(tokens[None], use_cache=False)[0]
                return (
                    model.score(hidden)[0, positions].squeeze(1).float()
                )  # a classifier keeps a column for each label
            # A teacher may lack the policy's last tokens. As in training, it reads the id 0 in their place.
            vocabulary_size = len(model.get_input_embeddings().weight)
            tokens = torch.where(tokens < vocabulary_size, tokens, 0)
            inputs = {"input_ids": tokens[None]}
            if self.images:
                inputs |= Vision(model, self.images).stock_inputs(tokens.cpu().numpy())
            return model(**inputs, use_cache=False).logits[0, positions].float()

    def _autocast(self) -> torch.autocast:
        if self.dtype == torch.float32:
            return torch.autocast(self.model.device.type, enabled=False)
        return torch.autocast(self.model.device.type, dtype=self.dtype)

    def _routing(self, sample: Sample) -> Routing | None:
        """Return the experts that the sampler chose. Only a model on which `watch_routers` was called follows them."""
        if sample.routing is None:
            return None
        # The sampler never ran the last token, so that token gets the experts of the one before.
        experts = np.concatenate([sample.routing, sample.routing[-1:]]).astype(np.int64)
        return Routing(torch.tensor(experts, device=self.model.device))


def _under_grammar(logits: Tensor, sample: Sample) -> Tensor:
    """Return the logits of a sample's scored tokens, in which the tokens that its grammar forbids are masked."""
    if sample.allowed is None:
        return logits
    is_allowed = np.ones(logits.shape, bool)
    for row, allowed in enumerate(sample.allowed):
        if allowed is not None:
            is_allowed[row] = allowed.flags(logits.shape[1])
    return logits.where(torch.tensor(is_allowed, device=logits.device), FORBIDDEN_LOGIT)


def gradient_of(weight: Tensor) -> Tensor:
    """Return a weight's gradient, which is zero if the loss did not reach the weight."""
    if weight.grad is None:
        return torch.zeros_like(weight)
    return weight.grad.to_dense() if weight.grad.is_sparse else weight.grad


def _batch_loss(
    objective: Objective, values: Tensor, entropy: Tensor | None, batch: TokenBatch, *, has_from_logits: bool
) -> Tensor:
    """Return the loss of the whole batch. Cross-entropy is written out again, and any other objective called once."""
    device = values.device
    weights = torch.tensor(np.concatenate([sample.scored_weights() for sample in batch.samples]), device=device)
    if type(objective) is CrossEntropy:
        return -(weights * values).mean()
    from_logits = None
    if has_from_logits:
        values, from_logits = values.unbind(1)
    targets = [_scored_tokens(sample, device) for sample in batch.samples]
    sample_indices = [torch.full_like(tokens, index) for index, tokens in enumerate(targets)]
    scores = Scores(
        values=values,
        targets=torch.cat(targets),
        index=torch.arange(len(values), device=device),
        sample=torch.cat(sample_indices),
        entropy=entropy,
        from_logits=from_logits,
    )
    # The counts are taken again here, so that a run which divides by wrong ones fails the check.
    recounted = TokenBatch(
        examples=batch.examples,
        token_count=len(values),
        example_count=len(batch.examples),
        columns={name: column.to(device) for name, column in batch.columns.items()},
        weights=weights,
    )
    loss, _ = objective.loss(scores, recounted)
    return loss


def _scored_tokens(sample: Sample, device: torch.device) -> Tensor:
    return torch.tensor(sample.tokens[sample.scored], device=device)
