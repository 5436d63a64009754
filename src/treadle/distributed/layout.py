"""The layout: how many ranks a run has for each kind of parallelism, and whether that can work."""

import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.distributed as dist

from treadle.distributed.options import ParallelOptions
from treadle.errors import InputError, require

# These are the device mesh's dimensions. Neighbouring ranks differ in the last, which has the most traffic.
DIMENSIONS = ("pp", "replicas", "dp", "tp")
_INTERLEAVED_STAGES_PER_RANK = 2
_SUGGESTIONS = 3  # how many working layouts a refusal names


@dataclass(frozen=True)
class Layout:
    """The degree of each kind of parallelism, named as in `ParallelOptions`. `Layout()` is a single process."""

    pp: int = 1
    replicas: int = 1
    dp: int = 1
    tp: int = 1
    interleaved: bool = False
    offload: bool = False
    cp: int = 1
    ep: int = 1  # These ranks are among the `dp` ranks, so they do not add to the size.

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the device mesh. Its `dp` dimension includes the context-parallel ranks."""
        return self.pp, self.replicas, self.shards, self.tp

    @property
    def shards(self) -> int:
        """The number of ranks over which FSDP shards the weights."""
        return self.dp * self.cp

    @property
    def size(self) -> int:
        """The total number of ranks."""
        return self.pp * self.replicas * self.shards * self.tp

    @property
    def stages(self) -> int:
        """The total number of pipeline stages."""
        return self.pp * _INTERLEAVED_STAGES_PER_RANK if self.interleaved else self.pp

    @property
    def sharded(self) -> bool:
        """Whether FSDP holds the weights."""
        return self.shards > 1 or self.offload

    @property
    def splits(self) -> bool:
        """Whether the model is sharded or cut up, so that no rank holds it whole."""
        return self.sharded or self.tp > 1 or self.pp > 1

    def replicated(self) -> "Layout":
        """Return the same layout with replicas in place of FSDP shards."""
        return replace(self, replicas=self.replicas * self.dp, dp=1)

    def __str__(self) -> str:
        """Return the flags that ask for this layout."""
        flags = []
        for name in (*DIMENSIONS, "cp", "ep"):
            degree = getattr(self, name)
            if degree > 1:
                flags.append(f"--parallel.{name} {degree}")
        if self.interleaved:
            flags.append("--parallel.schedule interleaved")
        if self.offload:
            flags.append("--parallel.offload true")
        return " ".join(flags) or "--parallel.dp 1"


def given_ranks() -> int | None:
    """Return the number of ranks if torchrun or the caller has already started them, and otherwise None."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    if all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR")):
        return int(os.environ["WORLD_SIZE"])
    return None


@dataclass(frozen=True)
class _Resources:
    """What a layout has to fit into."""

    device_type: str
    started_ranks: int | None  # None where treadle will launch the ranks
    gpus: int | None  # the GPUs for training on this machine, or None on any device but CUDA


def choose_layout(
    options: ParallelOptions,
    device: torch.device,
    why_model_refuses: Callable[[Layout], str | None],
    spare_gpus: int = 0,
) -> Layout:
    """Return the layout that the options ask for, or refuse it with a message that names some that would work.

    `why_model_refuses(layout)` returns the reason why the model cannot run under a layout, or None if it can.
    `spare_gpus` are left for rollout workers.
    """
    gpus = None
    if device.type == "cuda":
        gpus = torch.cuda.device_count() - spare_gpus
        require(gpus > 0, f"{spare_gpus} rollout workers would leave no GPU to train on.")
    resources = _Resources(device_type=device.type, started_ranks=given_ranks(), gpus=gpus)
    why_refused = partial(_why_refused, resources=resources, why_model_refuses=why_model_refuses)

    requested = _requested_layout(options, resources)
    reason = why_refused(requested)
    if reason is None:
        return requested
    if options.dp is None and why_refused(requested.replicated()) is None:
        return requested.replicated()

    working = (layout for layout in _alternatives(requested, resources) if why_refused(layout) is None)
    suggestions = [str(layout) for layout in itertools.islice(working, _SUGGESTIONS)]
    message = f"{requested} cannot work: {reason}."
    if suggestions:
        message += f" These would: {'; '.join(suggestions)}."
    raise InputError(message)


def _requested_layout(options: ParallelOptions, resources: _Resources) -> Layout:
    """Return the layout of the options. Where they leave `dp` open, it takes the ranks or GPUs that are left over."""
    available = resources.started_ranks or resources.gpus
    if options.dp:
        dp = options.dp
    elif available:
        other_ranks = options.pp * options.replicas * options.tp * options.cp
        dp = max(available // other_ranks, 1)
    else:
        dp = options.ep
    return Layout(
        pp=options.pp,
        replicas=options.replicas,
        dp=dp,
        tp=options.tp,
        interleaved=options.schedule == "interleaved" and options.pp > 1,
        offload=options.offload,
        cp=options.cp,
        ep=options.ep,
    )


def _why_refused(
    layout: Layout, *, resources: _Resources, why_model_refuses: Callable[[Layout], str | None]
) -> str | None:
    """Return the reason why the layout cannot work, as a clause, or None if it can."""
    if resources.started_ranks:
        if layout.size != resources.started_ranks:
            return f"it has {layout.size} ranks, and {resources.started_ranks} were started"
    elif resources.gpus and layout.size > resources.gpus:
        return (
            f"it has {layout.size} ranks, and this machine has {resources.gpus} GPUs for them "
            "(several machines need torchrun)"
        )
    if resources.device_type == "mps" and layout != Layout():
        return "MPS has one device and no collectives"
    if min(layout.shape) > 1:
        return "all four kinds of parallelism at once have not been tested"
    if layout.dp % layout.ep:
        return f"the {layout.ep} ranks of ep are taken from the {layout.dp} of dp, which they must divide"
    return why_model_refuses(layout)


def _alternatives(requested: Layout, resources: _Resources) -> list[Layout]:
    """Return the layouts that have a possible number of ranks, those most like the requested one first."""
    if resources.started_ranks:
        size = resources.started_ranks
    elif resources.device_type == "mps":
        size = 1
    elif resources.gpus:
        size = min(requested.size, resources.gpus)
    else:
        size = requested.size

    def changed_dimensions(layout: Layout) -> int:
        degrees = zip(layout.shape, requested.shape, strict=True)
        return sum(1 for degree, requested_degree in degrees if degree != requested_degree)

    return sorted(_layouts_of_size(size), key=changed_dimensions)


def _layouts_of_size(size: int) -> Iterator[Layout]:
    divisors = [number for number in range(1, size + 1) if size % number == 0]
    for pp, tp, replicas in itertools.product(divisors, repeat=3):
        dp, remainder = divmod(size, pp * tp * replicas)
        if remainder == 0:
            yield Layout(pp=pp, replicas=replicas, dp=dp, tp=tp)
