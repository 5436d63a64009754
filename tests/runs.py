"""Whole runs on tiny models: their data, ways to interrupt them, and what they leave behind."""

import copy
import multiprocessing
import os
import random
import signal
import socket
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file

import treadle
from treadle.checkpoint.format import Checkpoint
from treadle.checkpoint.store import Store
from treadle.distributed.launch import PRELOAD

import tiny

if torch.version.cuda is None:  # peft imports bitsandbytes, which starts CUDA, and a fork could then not use it
    PRELOAD += ["peft"]
PRELOAD += ["pytest", "datasets", *(f"transformers.models.{k}.modeling_{k}" for k in ("llama", "qwen3"))]
QUIET = treadle.LogOptions(tensorboard=False, peak_tflops=1)


def _words(draw, most):
    return " ".join(draw.choices(["red", "green", "blue", "cat", "dog", "a"], k=draw.randint(1, most)))


def chats(count=10, seed=0):
    draw = random.Random(seed)
    return [{"prompt": _words(draw, 5), "completion": _words(draw, 8)} for _ in range(count)]


def pairs(count=6, seed=0):
    draw = random.Random(seed)
    return [
        {"prompt": _words(draw, 5), "chosen": f"yes {_words(draw, 9)}", "rejected": f"no {_words(draw, 4)}"}
        for _ in range(count)
    ]


def prompts(count=7):
    return [{"prompt": f"Shared start. Question {number}:"} for number in range(count)]


def high_tokens(completion_ids, **columns):
    """Varies within every group, and is easy to learn."""
    return [sum(token >= 128 for token in ids) / len(ids) + ids[0] / 1000 for ids in completion_ids]


def options(kind, model, out, rows=None, **settings):
    """A short run of that task. A dict stands for that group's options."""
    reinforcement = kind in (treadle.GRPO, treadle.PPO)
    if kind is treadle.KTO:
        rows = rows or [{**row, "label": number % 3 > 0} for number, row in enumerate(chats())]
    rows = rows or (prompts() if reinforcement else pairs() if kind in (treadle.DPO, treadle.RewardModel) else chats())
    defaults = {"batch_size": 3, "log": QUIET, "device": "cpu", "precision": "float32", "data": {}, "optim": {}}
    if reinforcement:
        defaults |= {"batch_size": 2, "reward": high_tokens, "rollout": {}}
    inner = {"data": {"train": rows}, "optim": {"lr": 1e-2}, "rollout": {"group_size": 3, "max_new_tokens": 6}}
    needed = {"distill": treadle.DistillOptions(**settings.pop("distill"))} if kind is treadle.Distill else {}
    result, settings = kind(model=model, out=out, **needed), defaults | settings
    for name, value in settings.items():
        if isinstance(value, dict) and name != "reward":
            settings[name] = replace(getattr(result, name), **inner.get(name, {}) | value)
    return replace(result, **settings)


class At(treadle.Callback):
    """Sends this process a signal after a step, or with no signal, raises."""

    def __init__(self, step, number=None):
        self.step, self.number = step, number

    def after_step(self, state, result):
        if state.step == self.step:
            if self.number is None:
                raise ValueError("user code failed")
            os.kill(os.getpid(), self.number)


def in_process(function, *args, **kwargs):
    """The exit status of a call in a process of its own. All are forked from one that has done the imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOAD)
    process = context.Process(target=function, args=args, kwargs=kwargs)
    process.start()
    process.join()
    return process.exitcode


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def kill_at(settings, step):
    assert in_process(treadle.train, settings, callbacks=[At(step, signal.SIGKILL)]) == -signal.SIGKILL


def rows(folder):
    return tiny.read_jsonl(Path(folder) / "metrics.jsonl")


def curve(folder):
    """Every row, without what depends on the clock or the machine."""
    timed = ("step_seconds", "time/", "speed/", "memory/")
    return [{key: value for key, value in row.items() if not key.startswith(timed)} for row in rows(folder)]


def column(folder, key):
    return [row[key] for row in rows(folder) if key in row]


def events(folder, kind):
    return [event for event in tiny.read_jsonl(Path(folder) / "events.jsonl") if event["kind"] == kind]


def rollouts(folder):
    return [row for file in sorted(Path(folder).glob("rollouts/*.jsonl")) for row in tiny.read_jsonl(file)]


def saved_steps(folder):
    return Store(Path(folder)).steps()


def weights(folder):
    return load_file(Path(folder) / "model" / "model.safetensors")


def trained(folder):
    """Every trained model's weights in the last checkpoint."""
    return Checkpoint(Store(Path(folder)).path(saved_steps(folder)[-1])).read("engine", "weights")


def assert_same_run(ours, theirs):
    torch.testing.assert_close(weights(ours), weights(theirs), rtol=0, atol=0)
    torch.testing.assert_close(trained(ours), trained(theirs), rtol=0, atol=0)
    assert curve(ours) == curve(theirs)
    assert rollouts(ours) == rollouts(theirs)


class Gradients(treadle.Callback):
    """Keeps each step's flat gradient of every trained model, and a copy of the models as they were for it."""

    def __init__(self):
        self.steps = []

    def on_start(self, trainer):
        engine, step = trainer.engine, trainer.engine.step
        self.engine = engine

        def spy():
            self.steps.append({})
            for name, optimizer in engine.optimizers.items():
                grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in optimizer.parameters.values()]
                model = copy.deepcopy(engine.models[name].model).eval()
                model.zero_grad()
                self.steps[-1][name] = (model, torch.cat([grad.to_dense().flatten() for grad in grads]))
            return step()

        engine.step = spy
