"""A run's peak memory on one device, by part. On a CPU it is that of the whole process."""

from treadle.run.sizing.sizes import KEPT_BY_SAMPLER, Sizes
from treadle.run.sizing.workload import Batches, Workload
from treadle.tasks.options import is_reinforcement

Parts = dict[str, float]  # bytes, by what holds them

_GAPS = 0.55  # in glibc's heap, for each byte of activations, as real runs show


def peak(sizes: Sizes, batches: Batches, work: Workload, *, process: int, saves: bool) -> Parts:
    """The parts of the phase that needs the most. `process` is what Python and its libraries take.

    `saves` says whether a checkpoint is due before the end, and so is written while training goes on.
    """
    state = sizes.on_device
    standing = {"weights": state.weights, "optimizer state": state.optimizer}
    training, sampling = _training(sizes, work), _sampling(sizes, batches)
    if sizes.hardware.kind != "cpu":
        kept = min(sum(sampling.values()), KEPT_BY_SAMPLER * sizes.hardware.memory)
        phases = [training | {"sampler": kept}, sampling]
    else:  # the heap keeps what training has freed, and only partly uses it again
        standing["Python and libraries"] = process
        training["gaps in the heap"] = _GAPS * training["activations"]
        training["copy for a checkpoint"] = (saves and sizes.options.save.background) * (
            state.gradients + state.optimizer
        )
        phases = [training, sampling]
    return {part: size for part, size in (standing | max(phases, key=_total)).items() if size}


def on_host(sizes: Sizes, *, process: int, saves: bool) -> float:
    """A GPU rank's host memory: for reading a layer or the embeddings, for offloaded state, or for a checkpoint."""
    largest = 4 * max(weight.numel() for weight in sizes.policy.parameters())
    copy = (saves and sizes.options.save.background) * (sizes.state.gradients + sizes.state.optimizer)
    return process + sizes.layout.offload * sizes.state.total + max(2 * largest, copy)


def _training(sizes: Sizes, work: Workload) -> Parts:
    passes = sizes.activation_bytes(work.largest // sizes.layout.cp)
    # Keys and values that wait for a later chunk have gradients too.
    carried = 2 * work.carried * sizes.token_bytes / sizes.layout.tp / sizes.layout.cp
    return {"gradients": sizes.on_device.gradients, "activations": passes + carried, "gathered layers": sizes.gathered}


def _sampling(sizes: Sizes, batches: Batches) -> Parts:
    """With every reply at its greatest length. A sampler with less memory takes fewer rows at a time."""
    options = sizes.options
    if not (is_reinforcement(options) and sizes.samples_here):
        return {}
    rollout, hardware = options.rollout, sizes.hardware
    copy = sizes.policy.num_parameters() * sizes.dtype.itemsize  # whole, merged, and in the run's precision
    if not sizes.layout.splits and hardware.kind != "cuda":
        copy = 0
    elif not sizes.layout.splits and copy > KEPT_BY_SAMPLER * hardware.memory:  # then only what must be cast
        copy = sum(w.numel() * sizes.dtype.itemsize for w in sizes.policy.parameters() if w.dtype != sizes.dtype)
    tokens = (batches.prompt_tokens + len(batches.steps[0]) * rollout.max_new_tokens) * rollout.steps_per_episode
    most = rollout.cache_bytes or max((hardware.memory - sizes.on_device.total - copy) / 2, hardware.memory / 10)
    return {"sampler's weights": copy, "KV cache": min(tokens * sizes.token_bytes, most)}


def _total(parts: Parts) -> float:
    return sum(parts.values())
