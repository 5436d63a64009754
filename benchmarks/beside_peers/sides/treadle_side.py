"""treadle's side of every row, with its default flags."""

import json
import os
import sys
from pathlib import Path

from benchmarks.beside_peers import inputs, tool_task
from benchmarks.beside_peers.reward import varying_reward
from benchmarks.beside_peers.sides.programs import run_program, time_server
from benchmarks.beside_peers.sides.replies import time_replies
from benchmarks.beside_peers.trial import Side, in_own_process
from benchmarks.beside_peers.workloads import GROUP_SIZE, LORA_RANK, LR, ONE_TILE

WITHOUT_KERNELS = {"without_kernels": True}
FLOAT32_LORA = {"float32_lora": True}  # QLoRA's memory is compared with this.
COMMAND = [sys.executable, "-m", "treadle"]


def side(job):
    return Side(name="treadle", run=run, starts_a_process=job.workload.task in ("serve", "command", "call"))


def run(job, setup, folder, clock):
    if setup == WITHOUT_KERNELS:
        hide_kernels(folder)
    runners = {
        "eval": evaluate_loss,
        "choices": evaluate_choices,
        "sample": sample,
        "generate": generate,
        "serve": serve,
        "command": whole_command,
        "call": whole_call,
    }
    runner = runners.get(job.workload.task, train)
    runner(job, setup, folder, clock)


def hide_kernels(folder):
    """Leave this process and its children with no compiler and no built kernels, but with the hub's cache."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    os.environ.setdefault("HF_HOME", str(Path(user_cache, "huggingface")))
    os.environ["XDG_CACHE_HOME"] = str(folder / "empty-cache")
    os.environ["CXX"] = "false"


def training_options(job, setup, out):
    import treadle

    workload = job.workload
    data = treadle.DataOptions(
        train=job.rows,
        shuffle=False,
        max_length=workload.window or None,
        image_kwargs=ONE_TILE if workload.has_images else {},
    )
    settings = {
        "model": job.model,
        "quantize": workload.quantize,
        "out": out,
        "steps": workload.batch_count,
        "batch_size": workload.batch_size,
        "data": data,
        "lora": treadle.LoraOptions(rank=LORA_RANK if workload.lora else 0),
        "optim": treadle.OptimOptions(lr=LR, schedule="constant"),
        "parallel": treadle.ParallelOptions(dp=1),
        "log": treadle.LogOptions(level="warning"),
    }
    if setup == FLOAT32_LORA:
        settings |= {"quantize": None, "precision": "float32"}

    if workload.task == "classify":
        return treadle.Classify(**settings)
    if workload.task == "distill":
        rollout = treadle.RolloutOptions(group_size=1, max_new_tokens=workload.new_tokens)
        distill = treadle.DistillOptions(teacher=job.teacher, on_policy=True)
        return treadle.Distill(**settings, rollout=rollout, distill=distill)
    if workload.task == "ppo":
        rollout = treadle.RolloutOptions(group_size=1, max_new_tokens=workload.new_tokens)
        return treadle.PPO(**settings, reward=varying_reward, rollout=rollout)
    if workload.task == "grpo":
        tool_settings = {}
        if workload.data == "tools":
            tool_settings = {"tools": [tool_task.follow], "max_turns": tool_task.CALLS + 1}
        rollout = treadle.RolloutOptions(group_size=GROUP_SIZE, max_new_tokens=workload.new_tokens, **tool_settings)
        return treadle.GRPO(**settings, reward=varying_reward, rollout=rollout)
    classes = {"pretrain": treadle.Pretrain, "dpo": treadle.DPO, "kto": treadle.KTO, "reward": treadle.RewardModel}
    return classes.get(workload.task, treadle.SFT)(**settings)


def describe_last_step(metrics):
    phases = []
    for key, seconds in metrics.items():
        if key.startswith("time/") and seconds >= 0.05:
            phases.append(f"{key.removeprefix('time/')} {seconds:.1f} s")
    note = f"Its last step's phases: {', '.join(phases)}."
    if "turns/count" in metrics:
        note += f" A rollout makes {metrics['turns/count'] - 1:.1f} calls."
    return note


def train(job, setup, folder, clock):
    import treadle

    class StepTimer(treadle.Callback):
        def after_step(self, state, result):
            metrics = result.metrics
            clock.end_step(loss=float(metrics["loss"]), tokens=metrics["tokens"], flops=metrics["flops"])

    result = treadle.train(training_options(job, setup, folder / "run"), callbacks=[StepTimer()])
    clock.trial.note = describe_last_step(result.metrics)


def forward_flops(job, texts):
    """Return the operations of the matmuls in one forward pass over these texts."""
    from tokenizers import Tokenizer

    encodings = Tokenizer.from_file(job.tokenizer_file).encode_batch(texts, add_special_tokens=False)
    return 2 * job.parameter_count * sum(len(encoding.ids) for encoding in encodings)


def evaluate_loss(job, setup, folder, clock):
    import treadle

    for number in clock.step_numbers():
        rows = job.batch(number)
        flops = forward_flops(job, [row["prompt"][0]["content"] + row["completion"][0]["content"] for row in rows])
        clock.begin()
        data = treadle.DataOptions(valid=rows)
        metrics = treadle.evaluate(treadle.SFT(model=job.model, data=data, log=treadle.LogOptions(level="warning")))
        clock.end_step(loss=metrics["eval/loss"], flops=flops)


def evaluate_choices(job, setup, folder, clock):
    import treadle

    rows = job.batch(0)
    flops = forward_flops(job, [row["question"] + "".join(row["choices"]) for row in rows])
    benchmarks = treadle.EvalOptions(benchmarks=[inputs.write_choice_task(rows, folder)])
    for _ in clock.step_numbers():
        clock.begin()
        options = treadle.SFT(model=job.model, eval=benchmarks, log=treadle.LogOptions(level="warning"))
        clock.end_step(loss=treadle.evaluate(options)["benchmark/sums/brier_score"], flops=flops)


def sample(job, setup, folder, clock):
    """Time the sampling half of a GRPO step, at temperature 1 and with no stop token."""
    from treadle.commands.loaded_model import LoadedModel
    from treadle.inference.requests import Request, Sampling

    loaded = LoadedModel(job.model, device="auto", precision="auto")
    chats = [row["prompt"] for row in job.batch(0)]
    prompts = loaded.tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    shared_count = len(os.path.commonprefix(prompts))  # noqa: RUF071  (These are token ids, and not paths.)
    prompt_tokens = shared_count + sum(len(prompt) - shared_count for prompt in prompts)
    repeated = [prompt for prompt in prompts for _ in range(GROUP_SIZE)]
    for _ in clock.step_numbers():
        clock.begin()
        requests = [Request(prompt, seed) for seed, prompt in enumerate(repeated)]
        completions = loaded.sampler.sample(requests, Sampling(job.workload.new_tokens))
        new_tokens = sum(len(completion.tokens) for completion in completions)
        clock.end_step(tokens=new_tokens, flops=2 * job.parameter_count * (prompt_tokens + new_tokens))


def generate(job, setup, folder, clock):
    import treadle

    workload = job.workload
    settings = {"max_new_tokens": workload.new_tokens, "temperature": 0}
    if workload.quantize:
        settings["quantize"] = workload.quantize
    generator = treadle.Generator(job.model, **settings)

    def reply(prompts):
        if len(prompts) == 1:
            return generator(prompts)
        number = len(clock.trial.steps)
        prompt_file = inputs.write_json_lines([{"prompt": prompt} for prompt in prompts], folder / f"in-{number}.jsonl")
        reply_file = generator.write_replies(prompt_file, to=folder / f"out-{number}.jsonl")
        return [row["text"] for row in inputs.read_json_lines(reply_file, count=None)]

    time_replies(job, clock, reply)


def serve(job, setup, folder, clock):
    time_server([*COMMAND, "serve", "--model", job.model], job, folder, clock)


def end_whole_run(clock, out):
    """End a step that was a whole run, with the first loss and the operations that its folder records."""
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    steps = [row for row in rows if "loss" in row]
    clock.end_step(loss=steps[0]["loss"], flops=sum(row["flops"] for row in steps))


def whole_command(job, setup, folder, clock):
    data_file = inputs.write_json_lines(job.rows, folder / "rows.jsonl")
    for number in clock.step_numbers():
        out = folder / f"run-{number}"
        command = [*COMMAND, "sft", "--model", job.model, "--out", out, "--batch_size", job.workload.batch_size]
        command += ["--data.train", data_file, "--data.shuffle", "false", "--data.cache", folder / f"cache-{number}"]
        command += ["--optim.lr", LR, "--optim.schedule", "constant", "--parallel.dp", 1]
        clock.begin()
        run_program(command)
        end_whole_run(clock, out)


def train_to_the_end(job, setup, out):
    import treadle

    treadle.train(training_options(job, setup, out))


def whole_call(job, setup, folder, clock):
    for number in clock.step_numbers():
        out = folder / f"run-{number}"
        clock.begin()
        in_own_process(train_to_the_end, job, setup, out)
        end_whole_run(clock, out)
