"""A training step beside TRL's, in one run: the same model, batches, precision and optimizer.

    python benchmarks/beside_trl.py sft --data gsm8k/train.jsonl
    python benchmarks/beside_trl.py grpo --data gsm8k/train.jsonl

Each set-up runs in a process of its own, so that its peak memory is its own. treadle has its default flags, and runs
both first and last; the slower of its two times counts. TRL runs once for each micro-batch size, and its best counts.
"""

import argparse
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1", "TQDM_DISABLE": "1"}

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LR, GROUP, NEW_TOKENS, SHOTS = 1e-6, 8, 32, 2
BATCH = {"sft": 8, "grpo": 2}
TRL_MICRO_BATCHES = {"sft": [1, 2], "grpo": [1, 4]}
WARM_UP, STEPS = {"sft": 2, "grpo": 1}, {"sft": 4, "grpo": 2}


def rows(task, file, steps):
    with file.open() as lines:
        problems = [json.loads(line) for line in islice(lines, SHOTS + BATCH[task] * steps)]
    turns = [
        ([{"role": "user", "content": row["question"]}], [{"role": "assistant", "content": row["answer"]}])
        for row in problems
    ]
    if task == "sft":
        return [{"prompt": question, "completion": answer} for question, answer in turns[SHOTS:]]
    shots = [message for question, answer in turns[:SHOTS] for message in question + answer]
    return [{"prompt": shots + question} for question, _ in turns[SHOTS:]]


def varying(completion_ids, **columns):
    """A reward that differs within every group, so that no sample is left out of the backward pass."""
    return [sum(ids) % 1009 / 1009 for ids in completion_ids]


def run_treadle(task, data, steps, out, ends):
    import treadle

    class Clock(treadle.Callback):
        def after_step(self, state, result):
            ends.append(time.perf_counter())

    common = {
        "model": MODEL,
        "out": out,
        "steps": steps,
        "batch_size": BATCH[task],
        "precision": "float32",
        "data": treadle.DataOptions(train=data, shuffle=False),
        "optim": treadle.OptimOptions(lr=LR, schedule="constant"),
        "log": treadle.LogOptions(level="warning"),
    }
    rollout = treadle.RolloutOptions(group_size=GROUP, max_new_tokens=NEW_TOKENS)
    options = treadle.SFT(**common) if task == "sft" else treadle.GRPO(**common, reward=varying, rollout=rollout)
    return treadle.train(options, callbacks=[Clock()]).metrics["loss"]


def run_trl(task, data, steps, out, ends, micro_batch):
    import datasets
    import torch
    import transformers
    import trl

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            ends.append(time.perf_counter())

    transformers.logging.set_verbosity_error()
    samples = BATCH[task] * (GROUP if task == "grpo" else 1)
    common = {
        "output_dir": out,
        "max_steps": steps,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": samples // micro_batch,
        "learning_rate": LR,
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch_fused",
        "bf16": False,
        "activation_checkpointing": False,
        "use_cpu": not torch.cuda.is_available(),
        "model_init_kwargs": {"dtype": torch.float32},
        "shuffle_dataset": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }
    inputs = {"model": MODEL, "train_dataset": datasets.Dataset.from_list(data), "callbacks": [Clock()]}
    if task == "sft":
        trainer = trl.SFTTrainer(args=trl.SFTConfig(**common, train_sampling_strategy="sequential"), **inputs)
    else:
        config = trl.GRPOConfig(**common, num_generations=GROUP, max_completion_length=NEW_TOKENS)
        trainer = trl.GRPOTrainer(args=config, reward_funcs=varying, **inputs)
    for printer in (transformers.PrinterCallback, transformers.ProgressCallback):
        trainer.remove_callback(printer)
    trainer.train()
    return [row["loss"] for row in trainer.state.log_history if "loss" in row][-1]


def measure(run, task, data, steps, *more):
    """Seconds for a steady step, seconds until the first step has ended, peak GB, and the last loss."""
    started, ends = time.perf_counter(), []
    with tempfile.TemporaryDirectory() as out:
        loss = run(task, data, WARM_UP[task] + steps, out, ends, *more)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return (ends[-1] - ends[-1 - steps]) / steps, ends[0] - started, peak / 1e9, loss


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=BATCH)
    parser.add_argument("--data", type=Path, required=True, help="JSON lines with `question` and `answer`, as in GSM8K")
    parser.add_argument("--steps", type=int, help="timed steps")
    parser.add_argument("--trl", type=int, nargs="*", help="TRL's micro-batch sizes")
    options = parser.parse_args()
    task, steps = options.task, options.steps or STEPS[options.task]
    data = rows(task, options.data, WARM_UP[task] + steps)
    sizes = TRL_MICRO_BATCHES[task] if options.trl is None else options.trl
    theirs = [(f"TRL, {size} a micro-batch", run_trl, size) for size in sizes]
    times = {run_treadle: [], run_trl: []}
    print(f"{task:24}{'s/step':>8}{'start s':>9}{'peak GB':>9}{'last loss':>11}")
    for name, run, *more in [("treadle", run_treadle), *theirs, *[("treadle again", run_treadle)] * bool(theirs)]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            step, start, peak, loss = process.submit(measure, run, task, data, steps, *more).result()
        times[run].append(step)
        print(f"{name:24}{step:8.2f}{start:9.1f}{peak:9.2f}{loss:11.4f}", flush=True)
    if theirs:
        print(f"treadle is {min(times[run_trl]) / max(times[run_treadle]):.2f} times as fast as TRL's best")


if __name__ == "__main__":
    main()
