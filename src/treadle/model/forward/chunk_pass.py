"""One chunk of a forest on its way through a model: from tokens to hidden states, and on to log-probs."""

import inspect
from collections import defaultdict
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from treadle import fallbacks
from treadle.batching.forest import Forest, Ints
from treadle.data.sample import TokenSet
from treadle.engine.hardware import upload
from treadle.engine.output import Output
from treadle.engine.working_copies import matmul_dtype
from treadle.model.attention.forest import ForestAttention
from treadle.model.backbone import Inputs, hidden_states, our_operations, stock_hidden_states
from treadle.model.forward.encoder_pass import EncoderPass
from treadle.model.forward.micro_batch import MicroBatch
from treadle.model.forward.paths import ModelPaths
from treadle.model.forward.stock_passes import StockForward, stock_passes
from treadle.model.head.chunked import Head, with_column
from treadle.model.head.forbidden import masked_logits
from treadle.model.head.softmax import plain_logprobs
from treadle.model.head.teacher import TEACHER, TeacherHead
from treadle.model.loading.copies import has_scalar_head
from treadle.model.loading.scalar_head import is_encoder, labels_of
from treadle.model.objective import Objective, Scores
from treadle.model.running import Pass
from treadle.model.shape import shape_of

PACKING = "packing"


class ChunkPass:
    """Runs a model on one micro-batch. Each of `row`, `hidden`, `values` and `fused_loss` makes a forward pass.

    An *output* is what the model gives at a position that predicts a scored token. Outputs are numbered as in the
    forest's `logits_indices`. The outputs of tokens that a grammar forces are not computed: they are all 0, and
    `values` and `fused_loss` fill them in. `_chunk` and `_forest` are without them.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        paths: ModelPaths,
        micro: MicroBatch,
        *,
        device: torch.device,
        temperature: float | None,
        teacher: TeacherHead | None,
    ) -> None:
        self._model = model
        self._paths = paths
        self._micro = micro
        self._device = device
        self._temperature = temperature or 1.0
        self._wants_entropy = temperature is not None
        self._teacher = teacher
        self._chunk = micro.computed_chunk
        self._forest = micro.computed_chunk.forest
        self._split = paths.placement.tokens
        # The outputs' places in the chunk, and the numbers of those that this rank computes.
        self._places = self._forest.logits_indices[self._chunk.outputs] - self._chunk.start
        self._own_outputs = self._chunk.outputs.start + self._split.own_indices(self._places)

        lookahead = paths.vision.lookahead(self._forest.tokens) if paths.vision else None
        self.attention = ForestAttention(micro.chunk, micro.carried.keys_values, flex=paths.flex, lookahead=lookahead)

    def row(self) -> Tensor:
        """Return the hidden states of all this rank's tokens, or on an earlier pipeline stage, the next one's input."""
        tokens, positions, _ = self._inputs
        attend = self._split.attention(self.attention, self._chunk.size)
        fallbacks.ran(PACKING)
        stages = self._paths.placement.stages
        if stages:
            return stages.run(self._micro.stage, self._micro.incoming, tokens, positions, attend)
        return hidden_states(self._model, tokens, positions, attend, self._image_inputs())

    def hidden(self) -> Tensor:
        """Return the hidden states of this rank's outputs: [outputs, width]."""
        if self._paths.capabilities.packing:
            _, _, own_places = self._inputs
            hidden = self.row().index_select(0, own_places)
        else:
            hidden = self._on_stock_path(self._stock_hidden)
        # If a grammar forces all of a step's tokens, the head gets a gradient of zeros under every layout alike.
        needs_head_gradient = self._paths.placement.sharded or self._micro.allowed is not None
        if needs_head_gradient and not len(hidden) and not has_scalar_head(self._model):
            hidden = self._touching_head(hidden)
        return hidden

    def values(self) -> tuple[Tensor, Tensor | None]:
        """Return the log-probs of all the chunk's outputs, from every rank, and in RL their entropies."""
        values, entropy = self._own_values()
        values = self._with_forced(self._split.gather(values, self._places))
        if entropy is not None:
            entropy = self._with_forced(self._split.gather(entropy, self._places))
        return values, entropy

    @property
    def can_fuse_loss(self) -> bool:
        """Whether a per-token loss can be computed inside the output head, by `fused_loss`."""
        return self._paths.capabilities.head and not has_scalar_head(self._model) and self._split.ranks == 1

    def fused_loss(self, objective: Objective) -> Output:
        """Compute a per-token loss a few rows at a time, and take its gradient while those rows' logits are at hand."""
        hidden = self.hidden()
        first = self._chunk.outputs.start
        totals: dict[str, Tensor | float] = defaultdict(float)

        def loss_of(scores: Scores) -> Tensor:
            loss, metrics = objective.loss(scores, self._micro.batch)
            for name, value in metrics.items():
                totals[name] += torch.as_tensor(value).detach()
            return loss

        def loss_of_rows(rows: slice, logprobs: Tensor, entropy: Tensor | None) -> Tensor:
            outputs = slice(first + rows.start, first + rows.stop)
            return loss_of(self._scores_in(self._forest, outputs, logprobs, entropy))

        if len(hidden):
            targets = self._upload(self._forest.targets[self._chunk.outputs])
            loss = self._head().loss(hidden, targets, loss_of_rows)
        else:
            loss = hidden.sum().float()
        forced_scores = self._forced_scores()
        if forced_scores is not None:
            loss = loss + loss_of(forced_scores)
        return Output(loss, totals)

    def scores(self, outputs: slice, values: Tensor, entropy: Tensor | None) -> Scores:
        """Return the values of these outputs of the forest, in the form that an objective takes."""
        return self._scores_in(self._micro.chunk.forest, outputs, values, entropy)

    def _with_forced(self, computed: Tensor) -> Tensor:
        """Return the values of all the chunk's outputs, given those that were computed."""
        if self._micro.is_forced is None:
            return computed
        is_forced = self._micro.is_forced[self._micro.chunk.outputs]
        zeros = computed.new_zeros((len(is_forced), *computed.shape[1:]))
        return zeros.index_copy(0, self._upload(np.flatnonzero(~is_forced)), computed)

    def _forced_scores(self) -> Scores | None:
        """Return the scores of the chunk's forced tokens, or None if it has none."""
        if self._micro.is_forced is None:
            return None
        chunk = self._micro.chunk
        outputs = chunk.outputs.start + np.flatnonzero(self._micro.is_forced[chunk.outputs])
        if not len(outputs):
            return None
        values, entropy = self._in_usual_form(torch.zeros(len(outputs), device=self._device))
        return self._scores_in(chunk.forest, outputs, values, entropy)

    def _scores_in(self, forest: Forest, outputs: slice | Ints, values: Tensor, entropy: Tensor | None) -> Scores:
        from_logits = None
        if self._micro.from_logits:
            values, from_logits = values.unbind(1)
        samples = forest.samples[outputs]
        return Scores(
            values=values,
            targets=self._upload(forest.targets[outputs]),
            index=self._upload(forest.index[outputs]),
            sample=self._upload(samples),
            entropy=entropy,
            from_logits=from_logits,
            _host_sample=samples,
        )

    @cached_property
    def _inputs(self) -> tuple[Tensor, ...]:
        """This rank's tokens, their positions, and its outputs' places among them. They go up in one copy."""
        row = slice(self._chunk.start, self._chunk.stop)
        tokens = self._split.own_entries(self._forest.tokens[row])
        positions = self._split.own_entries(self._forest.positions[row])
        places = (self._forest.logits_indices[self._own_outputs] - self._chunk.start) // self._split.ranks
        joined = self._upload(np.concatenate([tokens, positions, places]))
        return joined.split([len(tokens), len(positions), len(places)])

    def _image_inputs(self) -> Inputs | None:
        vision = self._paths.vision
        forest = self._forest
        if vision is None or forest.tokens.min() >= 0:  # Only an image's tokens have negative ids.
            return None
        row = slice(self._chunk.start, self._chunk.stop)
        inputs = vision.inputs(forest.tokens[row])
        if vision.has_axes:
            positions = vision.positions(forest.tokens, forest.positions, forest.subtree_end)
            inputs["position_ids"] = self._upload(np.ascontiguousarray(positions[:, None, row]))
        return inputs

    def _touching_head(self, hidden: Tensor) -> Tensor:
        """Make empty hidden states depend on the head. Ranks that sum gradients need them for the same weights."""
        for weight in self._model.get_output_embeddings().parameters():
            if self._paths.placement.vocabulary:
                weight = weight.to_local()
            hidden = hidden + weight.flatten()[0]
        return hidden

    def _own_values(self) -> tuple[Tensor, Tensor | None]:
        if self._micro.wants_hidden:
            return _in_run_precision(self.hidden()), None
        if has_scalar_head(self._model):
            return self._scalar_head_values(), None
        if not self._paths.capabilities.head:
            return self._values_by_stock_head()
        hidden = self.hidden()
        if not len(hidden):  # A backward pass still reaches the layers through these empty values.
            return self._in_usual_form(hidden.sum(-1).float())
        targets = self._upload(self._forest.targets[self._own_outputs])
        return self._head().logprobs(hidden, targets)

    def _scalar_head_values(self) -> Tensor:
        """Return a classifier's logits, [outputs, labels], or else the head's one number for each output."""
        if is_encoder(self._model):
            logits = EncoderPass(self._model, self._paths, self._micro, self._device).logits()
            if self._paths.capabilities.packing:
                fallbacks.ran(PACKING)
        else:
            logits = self._model.score(self.hidden())
        if labels_of(self._model):
            return logits.float()
        return logits[:, 0].float()

    def _in_usual_form(self, values: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return what the head would, if these empty or zero `values` were its log-probs and all its other results."""
        entropy = values.detach() if self._wants_entropy else None
        if self._micro.from_logits:
            values = with_column(values, values)
        return values, entropy

    def _head(self) -> Head:
        def from_logits(rows: slice, logits: Tensor) -> Tensor:
            return self._from_logits(self._own_outputs[rows], logits)

        head = Head(
            linear=self._model.get_output_embeddings(),
            cap=shape_of(self._model.config).logit_cap,
            temperature=self._temperature,
            entropy=self._wants_entropy,
            softmax=self._paths.compiled_softmax,
            from_logits=from_logits if self._micro.from_logits else None,
            allowed=self._allowed(self._own_outputs),
        )
        vocabulary = self._paths.placement.vocabulary
        return head.on_rank(vocabulary) if vocabulary else head

    def _allowed(self, outputs: slice | Ints) -> list[TokenSet | None] | None:
        """Return the tokens that each of these outputs may predict, or None if the batch has no grammar."""
        allowed = self._micro.allowed
        if allowed is None:
            return None
        return [allowed[place] for place in self._forest.index[outputs].tolist()]

    def _from_logits(self, outputs: slice | Ints, logits: Tensor) -> Tensor:
        """Call the objective's `from_logits` on the logits of these outputs, and on the teacher's."""
        assert self._micro.from_logits
        with torch.autocast(logits.device.type, enabled=False):
            teacher_logits = None
            if self._teacher:
                index = self._upload(self._forest.index[outputs])
                teacher_logits = self._teacher(self._micro.batch.columns[TEACHER][index])
                teacher_logits = masked_logits(teacher_logits, self._allowed(outputs))
            return self._micro.from_logits(logits, teacher_logits)

    def _values_by_stock_head(self) -> tuple[Tensor, Tensor | None]:
        """Return the values from the model's own logits, which it changes in some way that `Head` does not know."""
        if self._paths.capabilities.packing:
            tokens, positions, _ = self._inputs
            inputs = {
                "input_ids": tokens[None],
                "position_ids": positions[None],
                "treadle_attend": self.attention,
                "use_cache": False,
            }
            with our_operations(self._model, Pass(self.attention, positions)):
                logits, _ = self._stock_logits(inputs, self._places)
        else:
            logits = self._on_stock_path(self._stock_logits)
        outputs = self._chunk.outputs
        logits = masked_logits(logits, self._allowed(outputs))
        targets = self._upload(self._forest.targets[outputs, None])
        values, entropy = plain_logprobs(logits, targets, self._temperature, self._wants_entropy)
        if self._micro.from_logits:
            values = with_column(values, self._from_logits(outputs, logits))
        return values, entropy

    def _on_stock_path(self, forward: StockForward) -> Tensor:
        """Run the stock forward pass on each segment, and then on fillers until the other ranks have finished."""
        outputs = list(stock_passes(self._forest, self._stock_inputs, forward))
        filler_tokens = np.zeros(2, np.int64)
        no_places = filler_tokens[:0]
        while len(outputs) < self._micro.stock_passes:
            filler = {"input_ids": self._upload(filler_tokens)[None], "use_cache": False}
            nothing, _ = forward(filler, no_places)
            outputs.append(nothing)
        return torch.cat(outputs)

    def _stock_inputs(self, tokens: Ints) -> Inputs:
        if self._paths.vision:
            return self._paths.vision.stock_inputs(tokens)
        return {"input_ids": self._upload(tokens)[None]}

    def _stock_hidden(self, inputs: Inputs, places: Ints) -> tuple[Tensor, ModelOutput]:
        is_text = self._paths.vision is None or inputs.keys() <= {"input_ids", "use_cache"}
        hidden, result = stock_hidden_states(self._model, inputs, towers=not is_text)
        return hidden[self._upload(places)], result

    def _stock_logits(self, inputs: Inputs, places: Ints) -> tuple[Tensor, ModelOutput]:
        index = self._upload(places)
        if "logits_to_keep" in inspect.signature(self._model.forward).parameters:
            result = self._model(**inputs, logits_to_keep=index)
            return result.logits[0].float(), result
        result = self._model(**inputs)
        return result.logits[0, index].float(), result

    def _upload(self, array: np.ndarray) -> Tensor:
        return upload(array, self._device)


def _in_run_precision(hidden: Tensor) -> Tensor:
    return hidden.to(matmul_dtype(hidden))
