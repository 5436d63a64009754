"""Shares this machine's GPUs out among the trials. Without CUDA, one trial trains at a time, on all cores."""

from treadle.engine.hardware import choose_device, gpu_names
from treadle.tasks.options import LanguageOptions, is_reinforcement


def usable_gpus(options: LanguageOptions) -> list[str]:
    """Return the GPUs that the trials may use, as CUDA_VISIBLE_DEVICES names them."""
    if choose_device(options.device).type != "cuda":
        return []
    return gpu_names()


def gpus_needed(options: LanguageOptions) -> int:
    """Return how many GPUs a trial takes: one, unless its flags ask for several ranks or for rollout workers."""
    parallel = options.parallel
    count = (parallel.dp or parallel.ep) * parallel.replicas * parallel.tp * parallel.pp * parallel.cp
    if is_reinforcement(options) and not options.rollout.ray_address:
        count += options.rollout.workers
    return count
