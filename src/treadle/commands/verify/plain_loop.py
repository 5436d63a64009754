"""What a run is compared with: the stock `transformers` model, one whole sample at a time, with its full logits."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from treadle.data.images.reader import ImageReader
from treadle.data.sample import Sample
from treadle.model.backbone import Model
from treadle.model.images.vision import Vision
from treadle.model.objective import Objective, Scores, TokenBatch
from treadle.model.recurrent.operations import without_libraries
from treadle.model.running import Routing, routed
from treadle.tasks.sft import CrossEntropy

LOSS_SCALE = 1024.0  # in float16: enough against underflow, and too little for an overflow


@dataclass(frozen=True)
class PlainLoop:
    """A stock model, and how a task reads it. Matmuls run in `dtype`, under autocast."""

    model: Model
    dtype: torch.dtype = torch.float32
    temperature: float | None = None  # RL's; with one, an objective gets entropies too
    shift: int = 1  # a token is scored from the position so far before it; 0 for a reward model
    from_logits: Callable[[Tensor, Tensor | None], Tensor] | None = None  # the objective's; values then have 2 columns
    teacher: "PlainLoop | None" = None
    images: ImageReader | None = None

    def values(self, sample: Sample) -> Tensor:
        """The log-probs of the sample's scored tokens, or what a scalar head gives for them."""
        return self._read(sample)[0]

    @torch.no_grad()
    def all_values(self, samples: Sequence[Sample]) -> Tensor:
        """`values` for each sample in turn, joined, on the CPU and without gradients."""
        return torch.cat([self.values(sample) for sample in samples]).cpu()

    def gradients(self, batch: TokenBatch, objective: Objective) -> dict[str, Tensor]:
        """The gradient of the whole batch's loss for each trained weight, on the CPU.

        The loss is differentiated by the values first, so that only one sample's activations exist at a time.
        """
        with torch.no_grad():
            parts, entropies = zip(*map(self._read, batch.samples), strict=True)
        values = torch.cat(parts).requires_grad_()
        entropy = None if entropies[0] is None else torch.cat(entropies)
        (upstream,) = torch.autograd.grad(_whole_loss(objective, values, entropy, batch), values)
        scale = LOSS_SCALE if self.dtype == torch.float16 else 1.0
        for sample, part in zip(batch.samples, upstream.split([len(part) for part in parts]), strict=True):
            self.values(sample).backward(scale * part)
        trained = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        gradients = {name: gradient_of(weight).cpu() / scale for name, weight in trained.items()}
        self.model.zero_grad()
        return gradients

    def _outputs(self, sample: Sample) -> Tensor:
        """For each scored token: the logits that predict it, or a scalar head's number."""
        model, half = self.model, self.dtype != torch.float32
        tokens = torch.tensor(sample.tokens, device=model.device)
        scored = torch.tensor(np.flatnonzero(sample.scored), device=model.device)
        with (
            torch.autocast(model.device.type, self.dtype if half else None, enabled=half),
            routed(self._routing(sample)),
            without_libraries(),
        ):
            if hasattr(model, "score"):
                hidden = model.base_model(tokens[None], use_cache=False)[0]
                return model.score(hidden)[0, scored - self.shift, 0].float()
            known = tokens.where(tokens < len(model.get_input_embeddings().weight), 0)  # as a teacher reads padding
            inputs = Vision(model, self.images).stock_inputs(known.cpu().numpy()) if self.images else {}
            return model(**{"input_ids": known[None], **inputs}, use_cache=False).logits[0, scored - self.shift].float()

    def _routing(self, sample: Sample) -> Routing | None:
        """Only a model whose routers are watched follows it. The sampler never ran the last token."""
        if sample.routing is None:
            return None
        table = np.concatenate([sample.routing, sample.routing[-1:]]).astype(np.int64)
        return Routing(torch.tensor(table, device=self.model.device))

    def _read(self, sample: Sample) -> tuple[Tensor, Tensor | None]:
        if (outputs := self._outputs(sample)).ndim == 1:
            return outputs, None
        logits = outputs / (self.temperature or 1.0)
        table = logits - logits.logsumexp(-1, keepdim=True)  # on a CPU, log_softmax's sum drifts by about 1e-4
        entropy = None if self.temperature is None else torch.special.entr(table.detach().exp()).sum(-1)
        values = table.gather(1, torch.tensor(sample.tokens[sample.scored], device=table.device)[:, None])[:, 0]
        if self.from_logits:
            teacher = self.teacher._outputs(sample) if self.teacher else None
            values = torch.stack([values, self.from_logits(outputs, teacher)], 1)
        return values, entropy


def _whole_loss(objective: Objective, values: Tensor, entropy: Tensor | None, batch: TokenBatch) -> Tensor:
    """Cross-entropy is written out again. Any other objective is called once, on the whole batch."""
    if type(objective) is CrossEntropy:
        return -values.mean()
    device = values.device
    targets = [torch.tensor(sample.tokens[sample.scored], device=device) for sample in batch.samples]
    samples = torch.cat([torch.full_like(each, number) for number, each in enumerate(targets)])
    values, from_logits = values.unbind(1) if values.ndim > 1 else (values, None)
    scores = Scores(values, torch.cat(targets), torch.arange(len(values), device=device), samples, entropy, from_logits)
    columns = {name: column.to(device) for name, column in batch.columns.items()}
    return objective.loss(scores, TokenBatch(batch.examples, len(values), len(batch.examples), columns))[0]


def gradient_of(weight: Tensor) -> Tensor:
    """A weight that the loss did not reach has a gradient of zero."""
    return torch.zeros_like(weight) if weight.grad is None else weight.grad


def norm(tensors: Mapping[str, Tensor]) -> float:
    """The length of the tensors as one vector."""
    return sum(_squared(tensor) for tensor in tensors.values()) ** 0.5


def relative_error(ours: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> float:
    """|ours - expected| / |expected|, with each side's tensors as one vector."""
    return sum(_squared(ours[name] - expected[name]) for name in expected) ** 0.5 / norm(expected)


def worst_tensor(ours: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> tuple[float, str]:
    """Return the largest relative error of one tensor, and that tensor's name.

    A gradient may be zero but for rounding, so no tensor counts as smaller than a hundredth of the largest.
    """
    sizes = {name: _squared(tensor) ** 0.5 for name, tensor in expected.items()}
    least = max(sizes.values()) / 100
    errors = []
    for name, size in sizes.items():
        difference = _squared(ours[name] - expected[name]) ** 0.5
        errors.append((difference / max(size, least), name))
    return max(errors)


def _squared(tensor: Tensor) -> float:
    return torch.linalg.vector_norm(tensor, dtype=torch.float64).item() ** 2
