"""Prefill and decoding on a CUDA device. Tokens are drawn there, and the host reads them after a burst of steps."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from treadle import fallbacks
from treadle.engine.hardware import total_memory, upload
from treadle.errors import TreadleError
from treadle.inference.native import paged
from treadle.inference.native.cuda import PATH, plan, probe
from treadle.inference.native.cuda.attention import PagedAttention, empty_layer, tiling_for
from treadle.inference.native.cuda.draw import draw
from treadle.inference.native.cuda.graphs import Graphs, Step
from treadle.inference.native.draw import require_finite
from treadle.inference.native.scheduler import Scheduler, Slot, Span
from treadle.inference.native.sequences import Decoding, TokenWriter
from treadle.inference.sampling.runners.cuda.weights import SamplingCopy
from treadle.model import backbone
from treadle.model.compiler import first_that_fits
from treadle.model.forward.compiled import compile_layers
from treadle.model.probing.survey import survey
from treadle.model.shape import shape_of

COMPILED = "compiled decoding"

_BURST = 16
_PREFILL_TOKENS = 8192
_WARM_UP_TOKENS = 200
_KEPT_SHARE = 0.2  # of the device's memory: the most that is held between calls


class CudaGeneration:
    """A `Generation` in one precision. Its copies, cache and graphs are kept between calls if they are small."""

    most_rows = 1024

    def __init__(self, model: backbone.Model, *, compile: bool) -> None:
        """Runs the probes, in the caller's autocast state. Raises where the model or the device does not suit."""
        self._device = device = model.device
        self._dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
        self._room = int(_KEPT_SHARE * total_memory(device))
        self._weights = SamplingCopy(model, self._dtype, self._room)
        self._model = self._weights.model
        self._capped = bool(shape_of(model.config).logit_cap)
        self._graphs = Graphs(device)
        self._steps: dict[tuple[int, bool], tuple[plan.Plan, Step]] = {}  # by rows, and whether they have tiles
        self._layers: dict[int, Tensor] = {}
        self._capacity = 0  # in pages; one more is the fillers'
        self._addresses: list[int] = []
        with self._running():
            self._refresh()
            found = survey(self._model)
            self._calls = found.attention
            if found.states or any(call.sinks is not None or call.grid > 1 for call in self._calls.values()):
                raise NotImplementedError("its kernels have no recurrent layers, attention sinks or chunked attention")
            tilings = [tiling_for(self._calls.values(), device, lean=lean) for lean in (False, True)]
            self._tiling = first_that_fits(tilings, self._check_attention)
            self.page_bytes = found.token_bytes
            if compile:
                self._compile()
            hidden = self._warm_up()[-8:]
            if not probe.draw_agrees(self._model, hidden, self._logits(hidden)):
                raise NotImplementedError("its draw gives other log-probs than the model's head")

    @property
    def copied_bytes(self) -> int:
        return self._weights.nbytes

    @property
    def cache_bytes(self) -> int:
        return self._capacity * self.page_bytes

    def generate(
        self,
        decodings: Sequence[Decoding],
        writer: TokenWriter,
        most_pages: int,
        max_running: int,
        more: Callable[[], Sequence[Decoding]] | None = None,
        version: Callable[[], object] = object,
    ) -> None:
        scheduler = Scheduler(decodings, most_pages, max_running, more=more is not None)
        with self._running():
            held = version()
            self._refresh()
            self._reserve(scheduler.cache.capacity, most_pages)
            while scheduler.waiting or scheduler.running:
                if joined := scheduler.admit():
                    paged.prefill(joined, _PREFILL_TOKENS, self._prefill_pass, writer.check_stop)
                    self._draw_first([row for row, _ in joined], writer)
                    scheduler.retire()
                if more:
                    scheduler.add(more())
                    if (current := version()) != held:
                        held = current
                        self._refresh()
                scheduler.grow(_BURST)
                if scheduler.running:
                    self._burst(scheduler.running, writer)
                    scheduler.retire()
        fallbacks.ran(PATH)
        if more is None and self.copied_bytes + self.cache_bytes > self._room:  # a worker has the device to itself
            self.release()

    def release(self) -> None:
        self._drop_cache()
        self._weights.release()

    @contextmanager
    def _running(self) -> Iterator[None]:
        # A graph must not point into autocast's cache of weights, which any thread may clear.
        autocast = torch.autocast(self._device.type, self._dtype, enabled=bool(self._dtype), cache_enabled=False)
        device = torch.cuda.device(self._device if self._device.type == "cuda" else -1)
        try:
            with torch.inference_mode(False), torch.no_grad(), autocast, device:
                yield
        except BaseException:
            self.release()  # the trainer may be about to save
            raise

    def _refresh(self) -> None:
        self._weights.refresh()
        addresses = [tensor.data_ptr() for tensor in chain(self._model.parameters(), self._model.buffers())]
        if addresses != self._addresses:
            self._drop_graphs()
            self._addresses = addresses

    def _reserve(self, pages: int, most_pages: int) -> None:
        """With some to spare, since a larger cache means new graphs."""
        if pages <= self._capacity <= most_pages:
            return
        self._drop_cache()
        pages = min(most_pages, pages + pages // 4)
        try:
            self._layers.update({layer: empty_layer(call, pages + 1) for layer, call in self._calls.items()})
        except torch.OutOfMemoryError:
            raise TreadleError(
                f"A key-value cache of {pages * self.page_bytes / 1e9:.3g} GB does not fit on the GPU beside what "
                "else is there. Give --rollout.cache_gb a lower value."
            ) from None
        self._capacity = pages

    def _drop_cache(self) -> None:
        self._drop_graphs()
        self._layers.clear()
        self._capacity = 0

    def _drop_graphs(self) -> None:
        self._steps.clear()
        self._graphs.clear()

    def _check_attention(self, tiling: plan.Tiling) -> None:
        if not probe.attention_agrees(self._calls.values(), tiling):
            raise NotImplementedError("its kernels give other results than plain attention")

    def _compile(self) -> None:
        if list(self._calls) != list(range(shape_of(self._model.config).layers)):
            fallbacks.fell_back(COMPILED, "the model's layers do not have one attention each")
        else:
            compile_layers(self._model, COMPILED)

    def _warm_up(self) -> Tensor:
        """One prefill, on which the layers are compiled and checked. The compiler tunes its kernels to this size."""
        tokens = min(_WARM_UP_TOKENS, shape_of(self._model.config).context or _WARM_UP_TOKENS)
        self._reserve(tokens, tokens)
        ((row, _),) = Scheduler([Decoding(0, [token % 50 for token in range(tokens)], 0, 1)], tokens, 1).admit()
        return self._prefill_pass([(row, 0, tokens)])

    def _forward(self, planned: plan.Plan) -> Tensor:
        tokens, positions = planned.inputs
        return backbone.hidden_states(
            self._model, tokens, positions, PagedAttention(self._layers, planned, self._tiling)
        )

    def _logits(self, hidden: Tensor) -> Tensor:
        """In the head's own type, unless they are capped."""
        return backbone.logits(self._model, hidden) if self._capped else self._model.get_output_embeddings()(hidden)

    def _prefill_pass(self, spans: Sequence[Span]) -> Tensor:
        tokens = sum(stop - start for _, start, stop in spans)
        twice = [*spans, *spans] if tokens == 1 else spans  # a length of 1 would be compiled apart
        return self._forward(plan.of_prefill(twice, self._tiling).to(self._device))[:tokens]

    def _draw_first(self, rows: Sequence[Slot], writer: TokenWriter) -> None:
        """One token for each row, from the hidden state that its prefill left."""
        logits = self._logits(torch.stack([row.next_hidden for row in rows]))
        positions = upload(np.array([row.length - 1 for row in rows]), self._device)
        tokens, logprobs = torch.empty_like(positions), torch.empty_like(positions, dtype=torch.float32)
        draw(logits, self._seeds(rows), positions, writer.sampling, tokens, logprobs)
        _write(rows, tokens[None], logprobs[None], writer)

    def _burst(self, rows: Sequence[Slot], writer: TokenWriter) -> None:
        """As many steps as the rows have pages for. A row with fewer repeats its last position, to no effect."""
        planned = plan.of_step(rows, self._tiling, scratch=self._capacity)
        fixed, step = self._step(planned)
        count = len(rows)
        ahead = np.array([row.decoding.left for row in rows]).clip(max=_BURST)
        steps = int(ahead.max())
        schedule = np.repeat(planned.inputs.numpy()[None], steps + 1, axis=0)  # each draw fills in the next tokens
        schedule[:, 1, :count] += np.minimum(np.arange(steps + 1)[:, None], ahead - 1)
        inputs, seeds = upload(schedule, self._device), self._seeds(rows)
        logprobs = torch.empty_like(inputs[1:, 0], dtype=torch.float32)
        for number in range(steps):
            fixed.inputs.copy_(inputs[number])
            logits = self._logits(step())[:count]
            draw(logits, seeds, inputs[number, 1], writer.sampling, inputs[number + 1, 0], logprobs[number])
        _write(rows, inputs[1:, 0, :count], logprobs[:, :count], writer)

    def _step(self, planned: plan.Plan) -> tuple[plan.Plan, Step]:
        """The step for plans of this kind, and the plan on the device that it reads, which now holds this one."""
        rows, pages = planned.inputs.shape[1], len(planned.table)
        kind = rows, bool(len(planned.tiles))
        if kind in self._steps and pages <= len(self._steps[kind][0].table):
            self._steps[kind][0].fill(planned)
        else:  # a table lists most pages once, but a short prefix for each of its rows
            room = max(pages + pages // 4, self._capacity + rows * plan.LEAST_SHARED)
            fixed = planned.of_fillers(room, scratch=self._capacity).to(self._device)
            step = self._graphs.capture(partial(self._forward, fixed), partial(fixed.fill, planned))
            self._steps[kind] = fixed, step
        return self._steps[kind]

    def _seeds(self, rows: Sequence[Slot]) -> Tensor:
        seeds = np.array([row.decoding.seed % 2**64 for row in rows], dtype=np.uint64)
        return upload(seeds.view(np.int64), self._device)


def _write(rows: Sequence[Slot], tokens: Tensor, logprobs: Tensor, writer: TokenWriter) -> None:
    """Both are [steps, rows]. This is where the host waits for the device."""
    logprobs = logprobs.to("cpu", non_blocking=True)
    drawn = tokens.cpu().T.tolist()
    finite = bool(logprobs.isfinite().all())
    writer.check_stop()
    for row, its_tokens, its_logprobs in zip(rows, drawn, logprobs.T.tolist(), strict=True):
        left = row.decoding.left
        if not finite:
            require_finite(its_logprobs[:left])
        writer.add(row.decoding, its_tokens[:left], its_logprobs[:left])
