"""Runs a task on the null GPU, and fails on any fall-back, sync, recompile or growth of memory that is not expected."""

import logging
import traceback
import warnings
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from torch._dynamo.utils import get_compilation_metrics

import treadle
from treadle import fallbacks, notices

SOURCE = Path(treadle.__file__).parent

# The places where every step waits for the device, as `recording_syncs` names them.
STEP_SYNCS = {"engine/output.py:_number", "engine/optim/optimizer.py:squared_norm"}
BACKWARD = "the backward pass"  # whose thread has no frame of treadle's


class Finished(BaseException):
    """Ends a run after its last watched step. It is no `Exception`, so nothing is saved, which fake ranks cannot do."""


@contextmanager
def recording_syncs(places):
    """Add to the set `places` the innermost function of treadle's at each wait for the device inside the block."""

    def record(message, *where):
        if "called a synchronizing" in str(message):
            ours = [frame for frame in traceback.extract_stack() if frame.filename.startswith(str(SOURCE))]
            ours = [frame for frame in ours if not frame.filename.endswith("checking.py")]  # its caller tells more
            places.add(f"{Path(ours[-1].filename).relative_to(SOURCE)}:{ours[-1].name}" if ours else BACKWARD)

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = record
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")


def compiled_graphs():
    """Return how many graphs have been compiled so far, by the name of their function."""
    return Counter(graph.co_name for graph in get_compilation_metrics() if graph.co_name and not graph.fail_type)


class Watch(treadle.Callback):
    """Records what a run does in each step. The first step may compile, check and allocate as it likes."""

    def __init__(self, steps):
        self.steps = steps
        self.syncs = set()
        self.graphs = []
        self.allocated = []
        self.reserved = []
        self.paths = set()
        self.fallbacks = {}

    def after_step(self, state, result):
        assert not result.skipped
        if not self.graphs:
            self.syncs.clear()
        self.graphs.append(compiled_graphs())
        self.allocated.append(torch.cuda.memory_stats()["requested_bytes.all.current"])
        self.reserved.append(torch.cuda.memory_reserved())
        self.paths = fallbacks.paths_run()
        self.fallbacks = {notice.name: notice.message for notice in notices.given() if notice.kind == "fallback"}
        if len(self.graphs) == self.steps:
            raise Finished

    def expect(self, *, paths, graphs, fallbacks=(), syncs=(), cached_bytes=0):
        """Hold the run to these fast paths and these numbers of graphs, with no other fall-backs or syncs.

        After the second step, memory may grow only by the `cached_bytes` that a library is known to keep.
        """
        assert self.fallbacks.keys() == set(fallbacks), f"The fall-backs are {self.fallbacks}."
        assert set(paths) <= self.paths, f"{set(paths) - self.paths} never ran."
        assert self.syncs <= STEP_SYNCS | set(syncs), f"It also waits in {self.syncs - STEP_SYNCS - set(syncs)}."
        assert self.graphs[-1] == Counter(graphs), f"The graphs after each step are {self.graphs}."
        assert self.graphs[0] == self.graphs[-1], f"It compiles after the first step: {self.graphs}."
        assert max(self.allocated[2:]) <= max(self.allocated[:2]) + cached_bytes, f"Memory grows: {self.allocated}."


def watched(options, *callbacks):
    """Train for `options.steps` steps, and return the `Watch`."""
    show_compiler_messages()
    watch = Watch(options.steps)
    with suppress(Finished), recording_syncs(watch.syncs):
        treadle.train(options, callbacks=[*callbacks, watch])
    assert len(watch.graphs) == options.steps
    return watch


def show_compiler_messages():
    """Print why a graph was compiled again, and the traceback of a failed compile, for a test that fails."""
    torch._logging.set_logs(recompiles=True)
    logger = logging.getLogger("treadle.model.compiler")
    logger.setLevel(logging.DEBUG)
    logger.addHandler(logging.StreamHandler())
    logger.propagate = False
