"""Captures decoding steps as CUDA graphs, which spare the host hundreds of kernel launches for each token."""

import threading
import warnings
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from treadle import fallbacks
from treadle.engine.hardware import out_of_memory
from treadle.errors import first_line
from treadle.model.checking import HALF_LAYER, Results, agrees

PATH = "CUDA graph replay"

Step = Callable[[], Tensor]


class Graphs:
    """A runner's CUDA graphs. They share one pool of memory, so a step's result holds only until the next step runs."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._failure = None if device.type == "cuda" else "the model is not on a CUDA device"
        self._step_waits: bool | None = None

    def capture(self, step: Step, load_inputs: Callable[[], None]) -> Step:
        """Return a function that does what `step` does, for whatever its tensors hold by then.

        `step` is captured on stand-in inputs. `load_inputs` then puts the real ones into the same tensors, and the
        graph is checked on those, so that a value which was baked into it shows. A step may overwrite its inputs, so
        the caller must load them again afterwards.
        """
        if not self._failure:
            try:
                return self._checked(step, load_inputs)
            except Exception as error:  # A model may do anything, and without a graph the step is still right.
                if out_of_memory(error):
                    raise
                self._failure = first_line(error)
        fallbacks.fell_back(PATH, self._failure)
        return step

    def clear(self) -> None:
        """Drop the graphs. Their memory is freed once the steps that `capture` has returned are dropped too."""
        self._graphs.clear()

    def _checked(self, step: Step, load_inputs: Callable[[], None]) -> Step:
        graph, output = self._record(step)
        load_inputs()
        expected = step().float()
        load_inputs()
        graph.replay()
        if not agrees(Results([expected]), Results([output]), HALF_LAYER, may_overflow=True):
            raise NotImplementedError("a replayed step gives other results than the step itself")
        self._graphs.append(graph)
        return partial(_replay, graph, output)

    def _record(self, step: Step) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        """Return a graph of the step, and the tensor into which it writes the step's result."""
        if not self._graphs:
            # The pools of dropped graphs stay reserved until this call, and a capture can free no memory for itself.
            torch.cuda.empty_cache()
        graph = torch.cuda.CUDAGraph()
        main_stream = torch.cuda.current_stream()
        side_stream = _side_stream(self._device)
        side_stream.wait_stream(main_stream)
        try:
            with torch.cuda.stream(side_stream):
                step()  # Libraries set themselves up on first use, which a graph cannot hold.
                if self._step_waits is None:
                    self._step_waits = _waits_for_device(step)
                if self._step_waits:
                    raise NotImplementedError("the model's forward pass waits for the device")
                # `torch.cuda.graph` would empty the allocator's cache for every graph, and not only for the first.
                pool = self._graphs[0].pool() if self._graphs else torch.cuda.graph_pool_handle()
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    output = step()
                finally:
                    graph.capture_end()
        finally:
            main_stream.wait_stream(side_stream)
        return graph, output


def _replay(graph: torch.cuda.CUDAGraph, output: Tensor) -> Tensor:
    graph.replay()
    fallbacks.ran(PATH)
    return output


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the one stream of all captures. Each stream has its own freed memory and its own cuBLAS workspace."""
    return torch.cuda.Stream(device)


def _waits_for_device(step: Step) -> bool:
    """Return whether the step makes the host wait for the device, which a graph cannot do.

    This is found beforehand, because a capture that meets a wait leaves torch's allocator and generator half way
    through it. The debug mode holds for all threads, so it only warns: another thread may wait as it likes.
    """
    mode = torch.cuda.get_sync_debug_mode()
    warned = set()

    def note(message: Warning | str, *where: object) -> None:
        if "called a synchronizing" in str(message):
            warned.add(threading.get_ident())

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = note  # type: ignore[assignment]
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return threading.get_ident() in warned
