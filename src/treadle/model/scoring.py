"""How a language task meets the engine: the split of a token batch, and the forward step for each part."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import torch
from torch import Tensor, nn

from treadle.data.forest import Path
from treadle.data.planner import Piece, paths_of, plan
from treadle.data.sample import Example
from treadle.engine.engine import Engine
from treadle.engine.output import Output
from treadle.engine.randomness import RandomState
from treadle.errors import require
from treadle.model.objective import Objective, TokenBatch
from treadle.model.scorer import Carry, Scorer

_SMALLEST_BUDGET = 16


@dataclass(frozen=True)
class Job:
    """A batch as the engine gets it: the objective for each model that should see it, or None for its bare scores."""

    batch: TokenBatch
    objectives: Mapping[str, Objective | None]
    counted: bool = True  # whether to add the computed tokens and operations to the metrics


@dataclass(frozen=True)
class _MicroBatch:
    model: str
    piece: Piece
    carry: Carry
    batch: TokenBatch
    objective: Objective | None
    dropout_states: list[RandomState]  # one for each chunk that ran ahead
    counts: dict[str, float]


class Scoring:
    """Splits jobs for some named scorers, by a token budget that falls when memory runs out."""

    def __init__(self, scorers: Mapping[str, Scorer], budget: int, *, shift: int = 1) -> None:
        """With `shift` 0, a scored token is read at its own position, as a reward model's last token is."""
        self.scorers, self.budget, self.shift = scorers, budget, shift
        self._vocabulary = min(scorer.model.get_input_embeddings().weight.shape[0] for scorer in scorers.values())
        self._sizes = {name: _Size.of(scorer) for name, scorer in scorers.items()}

    def split(self, job: Job) -> list[_MicroBatch]:
        paths = paths_of(job.batch.samples, shift=self.shift)
        largest = max((sample.tokens.max() for sample in job.batch.samples), default=0)
        require(
            largest < self._vocabulary,
            f"The data has token id {largest}, and the model only {self._vocabulary} tokens. Use its own tokenizer.",
        )
        micro_batches = []
        for name, objective in job.objectives.items():
            scorer = self.scorers[name]
            device = scorer.model.device
            batch = replace(job.batch, columns={key: column.to(device) for key, column in job.batch.columns.items()})
            units = [[path] for path in paths]
            if objective is not None and objective.unit == "example":
                rest = iter(paths)
                units = [list(islice(rest, len(example.samples))) for example in batch.examples]
            pieces = plan(units, self.budget, gradients=torch.is_grad_enabled(), plain=not scorer.fast)
            shared = {piece.forest: (Carry(), list[RandomState]()) for piece in pieces}
            for piece in pieces:
                counts = {"flops": self._sizes[name].flops(piece)} if job.counted else {}
                if job.counted and name == next(iter(job.objectives)):  # of one model, as `tokens` is
                    counts |= _token_counts(piece, paths)
                carry, states = shared[piece.forest]
                micro_batches.append(_MicroBatch(name, piece, carry, batch, objective, states, counts))
        return micro_batches

    def forward(self, models: Mapping[str, nn.Module], micro: _MicroBatch) -> Output:
        def run() -> Output:
            return models[micro.model](micro.piece, micro.carry, micro.batch, micro.objective)

        if micro.piece.ahead:
            micro.dropout_states.append(RandomState(self.scorers[micro.model].model.device))
            output = run()
        elif micro.dropout_states and not micro.piece.last:
            with micro.dropout_states.pop().replayed():  # the same dropout as when it ran ahead
                output = run()
        else:
            output = run()
        output.metrics = {**output.metrics, **micro.counts}
        return output

    def shrink(self) -> str | None:
        if self.budget <= _SMALLEST_BUDGET:
            return None
        self.budget = max(self.budget // 2, _SMALLEST_BUDGET)
        return f"micro-batches of {self.budget} tokens"


def read_scores(engine: Engine, model: str, examples: Sequence[Example]) -> Tensor:
    """One model's log-probs or values at every scored token, in the batch's order, on the CPU and without gradients."""
    batch = TokenBatch.of(examples)
    values = torch.zeros(batch.token_count)
    with engine.evaluating():
        for scores in engine.run(Job(batch, {model: None}, counted=False), forward_only=True).outputs:
            values[scores.index.cpu()] = scores.values.cpu()
    return values


def _token_counts(piece: Piece, paths: list[Path]) -> dict[str, float]:
    size, forest = piece.stop - piece.start, piece.forest
    unshared = sum(len(paths[sample].tokens) for sample in set(forest.samples.tolist())) if piece.last else len(forest)
    return {"computed_tokens": size, "recomputed_tokens": size * piece.ahead, "shared_tokens": unshared - len(forest)}


@dataclass(frozen=True)
class _Size:
    """Operations for a forward and backward pass: for a token, for a scored token, and for a query-key pair."""

    body: float
    head: float
    attention: float

    @classmethod
    def of(cls, scorer: Scorer) -> "_Size":
        model, config = scorer.model, scorer.model.config.get_text_config()

        def cost(weight: Tensor) -> float:
            active = getattr(config, "num_experts_per_tok", len(weight)) / len(weight) if weight.ndim == 3 else 1
            return (6 if weight.requires_grad else 4) * weight.numel() * active

        tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
        body = sum(cost(weight) for weight in model.base_model.parameters() if weight.ndim > 1 and weight not in tables)
        head = sum(map(cost, (model.score if scorer.scalar else model.get_output_embeddings()).parameters()))
        heads = getattr(config, "num_attention_heads", 0)
        width = heads and heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)
        return cls(body, head, 12 * width * getattr(config, "num_hidden_layers", 0))

    def flops(self, piece: Piece) -> float:
        """Work done again, for chunks or for activation checkpointing, does not count."""
        if piece.ahead:
            return 0.0
        reads = piece.forest.reads_between(piece.start, piece.stop)
        depths = piece.forest.positions[piece.start : piece.stop] + 1
        return float(self.body * len(depths) + self.head * (reads.stop - reads.start) + self.attention * depths.sum())
