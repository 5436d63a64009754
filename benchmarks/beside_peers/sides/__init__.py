"""Runs a row with treadle or with one of its peers. Each module describes its side with a `Side`."""

from benchmarks.beside_peers.sides import llama_cpp_side, lm_eval_side, trainer_side, transformers_side, trl_side


def peers_of(job):
    """Return the peers that can do the job."""
    workload = job.workload
    if workload.task == "ppo":  # TRL 1.20 has no PPO.
        return []
    if workload.task == "classify":
        return [trainer_side.side(job)]
    if workload.task == "choices":
        return [lm_eval_side.side(job)]
    if workload.task == "sample":
        return [transformers_side.generating_side(job)]
    if workload.task == "serve":
        return [llama_cpp_side.side(job), transformers_side.serving_side(job)]
    if workload.task == "generate" and workload.quantize:
        return [llama_cpp_side.side(job)]
    if workload.task == "generate":
        return [llama_cpp_side.side(job), transformers_side.generating_side(job)]
    return [trl_side.side(job)]
