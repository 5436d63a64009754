"""The load-balancing loss of a mixture of experts (arXiv 2101.03961), in a form that no split of the batch changes.

For each layer it is experts * sum(frequency * mean routing probability). The frequencies are those of the previous
global batch, so the loss is a sum over tokens, in which a shared token counts once for each sample that has it.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from treadle.engine.hardware import upload
from treadle.internals.transformers import recorder_of
from treadle.model.backbone import Model, body_of
from treadle.model.shape import shape_of


def routers_of(model: Model) -> tuple[list[str], int]:
    """The names of the modules that give router logits, and the logits' place in their output."""
    recorder = recorder_of(body_of(model), "router_logits")
    kind, within = getattr(recorder, "target_class", recorder), getattr(recorder, "layer_name", None) or ""
    if not isinstance(kind, type):
        return [], 0
    names = [name for name, module in model.named_modules() if isinstance(module, kind) and within in name]
    return names, getattr(recorder, "index", 1)


class _Recorder:
    """A router's forward hook, which keeps the logits of all its calls, or of the last alone."""

    def __init__(self, index: int, *, last_only: bool) -> None:
        self.logits: list[Tensor] = []
        self._index, self._last_only = index, last_only

    def __call__(self, module: nn.Module, inputs: Any, output: Any) -> None:
        logits = (output[self._index] if isinstance(output, tuple) else output).flatten(0, -2)
        self.logits = [logits] if self._last_only else [*self.logits, logits]


class Balance:
    def __init__(self, model: Model, weight: float, *, compiled: bool = False) -> None:
        self._model, self._weight, self._compiled = model, weight, compiled
        self._routers, index = routers_of(model)
        # A compiled layer has trial runs first. It keeps its hooks for good, since they are part of its graph.
        self._recorders = [_Recorder(index, last_only=compiled) for _ in self._routers]
        if compiled:
            self._attach()
        self._top_k = shape_of(model.config).experts_per_token
        self.frequencies: Tensor | None = None  # [routers, experts]; None stands for even ones
        self.counts: Tensor | None = None  # this rank's, in this batch so far
        self._tokens = 1

    def begin(self, tokens: int) -> None:
        """Reset the counts, before the gradient passes of a global batch with that many tokens."""
        self.counts, self._tokens = None, max(tokens, 1)

    def advance(self, counts: list[Tensor]) -> None:
        """Set the frequencies that the next batch uses, from every rank's counts of the last."""
        self._take()  # what activation checkpointing's second runs left
        if counts:
            self.frequencies = (torch.stack(counts).sum(0) / self._tokens).float()

    @contextmanager
    def watching(self) -> Iterator[dict[int, list[Tensor]]]:
        """After the block, this holds the logits of each router that ran in it."""
        logits: dict[int, list[Tensor]] = {}
        self._take()
        with ExitStack() as hooks:
            for hook in () if self._compiled else self._attach():
                hooks.enter_context(hook)
            yield logits
        logits |= self._take()

    def _attach(self) -> list[RemovableHandle]:
        modules: dict[str, nn.Module] = dict(self._model.named_modules())
        pairs = zip(self._routers, self._recorders, strict=True)
        return [modules[name].register_forward_hook(recorder) for name, recorder in pairs if name in modules]

    def _take(self) -> dict[int, list[Tensor]]:
        logits = {router: recorder.logits for router, recorder in enumerate(self._recorders) if recorder.logits}
        for recorder in self._recorders:
            recorder.logits = []
        return logits

    def loss(self, logits: dict[int, list[Tensor]], users: Tensor) -> Tensor:
        """One micro-batch's share of the loss. `users` has the number of samples that hold each token."""
        total = torch.zeros((), device=users.device)
        for router, parts in logits.items():
            probabilities = torch.cat(parts)[: len(users)].float().softmax(-1)
            experts = probabilities.shape[-1]
            if self.counts is None:
                self.counts = users.new_zeros(len(self._routers), experts)
            chosen = probabilities.topk(self._top_k).indices
            self.counts[router].index_add_(0, chosen.flatten(), users.repeat_interleave(self._top_k))
            if self.frequencies is None:
                self.frequencies = torch.full((len(self._routers), experts), self._top_k / experts)
            self.frequencies = upload(self.frequencies, users.device)
            total = total + experts * (probabilities * self.frequencies[router] * users[:, None]).sum()
        return total * (self._weight / len(self._routers) / self._tokens)
