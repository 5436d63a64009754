"""A tiny run of every task, and for every flag a value to try in it. Flags go by their dotted names."""

from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path

import treadle
from treadle.flags import declared_flags
from treadle.model.objective import Unit

import runs
import tiny

RL = {"rollout.group_size": 3, "rollout.max_new_tokens": 6}
# Each task's options class, its file of data, and the flags that it cannot do without.
TASKS = {
    "pretrain": (treadle.Pretrain, "texts", {"data.max_length": 32}),
    "sft": (treadle.SFT, "chats", {}),
    "dpo": (treadle.DPO, "pairs", {}),
    "kto": (treadle.KTO, "labelled", {}),
    "reward": (treadle.RewardModel, "pairs", {}),
    "classify": (treadle.Classify, "labelled", {}),
    "grpo": (treadle.GRPO, "prompts", {**RL, "reward": runs.high_tokens}),
    "ppo": (treadle.PPO, "prompts", {**RL, "reward": runs.high_tokens}),
    "distill": (treadle.Distill, "chats", {"distill.teacher": "teacher"}),
    "on-policy": (treadle.Distill, "prompts", {**RL, "distill.teacher": "teacher", "distill.on_policy": True}),
}
COMMON = {
    "model": "model",
    "steps": 3,
    "batch_size": 2,
    "device": "cpu",
    "precision": "float32",
    "optim.lr": 0.03,
    "log.level": "error",
    "log.tensorboard": False,
    "log.peak_tflops": 1,
}


def write_inputs(folder):
    """Write the models and the data that the flags here name, which are relative to this folder."""
    for seed, name in enumerate(("model", "teacher", "other")):
        tiny.save(folder / name, seed=seed, num_hidden_layers=1)
    turns = [{"role": role, "content": role} for role in ("user", "assistant", "user", "assistant")]
    chats = [{"messages": turns}]
    for row in runs.chats(3):
        messages = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}]
        chats.append({"messages": messages})
    rows = {
        "texts": [{"text": f"Document {number} fills one window."} for number in range(4)],
        "chats": chats,
        "labelled": [{**row, "label": number % 2 == 0} for number, row in enumerate(chats)],
        "tagged": [{**row, "label": label} for row, label in zip(chats, ("a", "c", "a,b", "c"), strict=True)],
        "pairs": [
            *runs.pairs(3),
            {"chosen": [*turns[:1], {"role": "assistant", "content": "good"}, *turns[2:]], "rejected": turns},
        ],
        "prompts": runs.prompts(4),
    }
    for name, content in rows.items():
        text = Path(tiny.write_jsonl(folder / f"{name}.jsonl", content)).read_text()
        tiny.write_jsonl(folder / f"{name}-reversed.jsonl", content[::-1])
        (folder / f"{name}-broken.jsonl").write_text(text + "{broken\n")


def flags_of(task):
    return [flag for flag, _ in declared_flags(TASKS[task][0])]


def build(task, *changes):
    """Return the options of the task's tiny run with these changes, as a user would make them in Python."""
    options_class, data, own_flags = TASKS[task]
    flags = {**COMMON, "data.train": "{data}.jsonl", **own_flags}
    for change in changes:
        flags.update(change)
    values = {}
    groups = {declared.name: {} for declared in fields(options_class) if is_dataclass(declared.type)}
    for flag in flags_of(task):
        if flag not in flags:
            continue
        value = flags[flag]
        if isinstance(value, ByTask):
            value = value.values.get(task, value.default)
        if isinstance(value, str):
            value = value.replace("{data}", data)
        group, _, name = flag.rpartition(".")
        (groups[group] if group else values)[name] = value
    for declared in fields(options_class):
        if declared.name in groups:
            values[declared.name] = declared.type(**groups[declared.name])
    return options_class(**values)


@dataclass(frozen=True)
class ByTask:
    """A value that depends on the task."""

    default: object
    values: dict


@dataclass(frozen=True)
class Trial:
    """How to try one flag."""

    value: object
    # These flags are set whenever this one is tried, since a run of three steps would not show its effect otherwise.
    stage: dict = field(default_factory=dict)
    # The flag is tried both without and with these, which should give it an effect.
    needs: dict = field(default_factory=dict)
    # This says why no tiny run on one CPU can show the effect. Such a flag must still be read, or else refused.
    unseen: str = ""


class Squares:
    """An objective that any task can train with."""

    unit: Unit = "token"

    def loss(self, scores, batch):
        return scores.values.square().sum() / batch.token_count, {}


class Echo:
    """An environment that answers every reply, and never ends."""

    def reset(self, prompt, **columns):
        return prompt

    def step(self, reply):
        return "Go on.", 0.0, False


def echo(text: str) -> str:
    """Return the text.

    Args:
        text: Any text.
    """
    return text


def agent(base_url, api_key, prompt, **columns):
    raise NotImplementedError


def first_groups(groups, count, random):
    return groups[:1]


def rank_advantages(groups):
    return [list(range(len(group))) for group in groups]


def equal_for_odd_prompts(prompts, completion_ids, **columns):
    rewards = runs.high_tokens(completion_ids)
    return [0.0 if str(prompt).count("1:") else reward for prompt, reward in zip(prompts, rewards, strict=True)]


def batch_size_reward(completion_ids, **columns):
    return [len(completion_ids) + reward for reward in runs.high_tokens(completion_ids)]


VALID = {"data.valid": "{data}.jsonl"}
EVALUATING = {**VALID, "eval.every_steps": 1}
DOCUMENTS = {"data.train": ByTask("{data}.jsonl", {"sft": "texts.jsonl", "distill": "texts.jsonl"})}
LORA = {"lora.rank": 2}
REPLAY = {"replay.episodes": 2}
TWO_PASSES = {"rollout.passes": 2}
UNEVEN_REPLIES = {"rollout.stop": list("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ")}
ENVIRONMENT = {"rollout.environment": Echo, **UNEVEN_REPLIES, "rollout.max_new_tokens": 20}
SERVER = {"rollout.backend": "vllm", "rollout.url": "http://127.0.0.1:9"}
NO_COLUMN = Trial("missing")  # A task that reads the flag refuses data without that column.

SPEED = "It changes only speed or memory."
RANKS = "It needs several ranks, whose result must be the same. tests/distributed compares them."
REMOTE = "It needs workers or a server, which tests/inference has."
LIMIT = "It acts only when something goes wrong."
REPORT = "It changes only what is printed or sent to a tracker, which tests/report looks at."
IMAGES = "It needs images, which tests/run/test_images.py has."
BENCHMARKS = "It needs lm-eval, which tests/run/test_benchmarks.py runs."
VERIFIERS = "It needs a verifiers environment, which tests/rollout/test_verifiers.py runs."
AGENT = "It needs an agent, which tests/rollout/test_agents.py runs."
JUDGE = "It needs a judge, which tests/rollout/test_judge.py has."
SANDBOX = "It needs the sandbox, which tests/rollout/test_sandbox.py runs."

TRIALS = {
    "out": Trial("elsewhere", unseen="Every run here has a folder of its own."),
    "steps": Trial(2),
    "epochs": Trial(2, stage={"steps": None}),
    "stop_after": Trial(1),
    "batch_size": Trial(3),
    "seed": Trial(1),
    "device": Trial("cuda", unseen="It needs a GPU."),
    "precision": Trial("bfloat16"),
    "compile": Trial(True, unseen=SPEED),
    "deterministic": Trial(True, unseen="It changes only a GPU's kernels."),
    "model": Trial("other"),
    "revision": Trial("v2"),
    "from_scratch": Trial(True),
    "tokenizer": Trial("bytes"),
    "new_tokens": Trial(["<new>"]),
    "micro_batch_tokens": Trial(16),
    "activation_checkpointing": Trial(True, unseen=SPEED),
    "quantize": Trial("int8", needs=LORA),
    "aux_loss_weight": Trial(0.5),
    "objective": Trial(Squares()),
    "offload": Trial(True, unseen=SPEED),
    "reward": Trial("regex:[a-z]"),
    "optim.name": Trial("sgd"),
    "optim.lr": Trial(0.01),
    "optim.weight_decay": Trial(0.5),
    "optim.clip_norm": Trial(1e-6),
    "optim.betas": Trial((0.5, 0.5)),
    "optim.eps": Trial(0.1),
    "optim.momentum": Trial(0.5, needs={"optim.name": "sgd"}),
    "optim.schedule": Trial("constant"),
    "optim.warmup_steps": Trial(2),
    "optim.decay_steps": Trial(9),
    "optim.floor": Trial(0.5),
    "optim.wsd_share": Trial(0.9, needs={"optim.schedule": "wsd"}),
    "optim.freeze": Trial("mlp"),
    "optim.no_decay": Trial("mlp", needs={"optim.weight_decay": 0.5}),
    "optim.lr_scale": Trial({"mlp": 0.5}),
    **{f"parallel.{name}": Trial(2, unseen=RANKS) for name in ("dp", "replicas", "tp", "pp", "cp", "ep", "timeout")},
    "parallel.schedule": Trial("interleaved", unseen=RANKS),
    "parallel.offload": Trial(True, unseen=RANKS),
    "save.every_steps": Trial(1),
    "save.every_epochs": Trial(1),
    "save.every_seconds": Trial(1e-9),
    "save.keep": Trial(1, stage={"save.every_steps": 1}),
    "save.best": Trial(ByTask("eval/loss", {"grpo": "eval/reward", "ppo": "eval/reward"}), needs=EVALUATING),
    "save.best_mode": Trial(
        ByTask("max", {"grpo": "min", "ppo": "min", "classify": "min"}),
        needs={**EVALUATING, "eval.samples": ByTask(1, {"grpo": 2, "ppo": 2})},
    ),
    "save.background": Trial(False, unseen=SPEED),
    "eval.every_steps": Trial(1, needs=VALID),
    "eval.every_epochs": Trial(1, needs=VALID),
    "eval.every_seconds": Trial(1e-9, needs=VALID),
    "eval.before_training": Trial(True, needs=VALID),
    "eval.max_examples": Trial(1, needs=VALID),
    "eval.samples": Trial(2, needs=VALID),
    "eval.pass_reward": Trial(0.01, needs={**VALID, "eval.samples": 2}),
    "eval.reward": Trial("regex:[a-z]", needs=VALID),
    "eval.reward_timeout": Trial(60.0, unseen=LIMIT),
    "eval.replies": Trial(1, needs={**VALID, "eval.max_new_tokens": 256}),
    "eval.max_new_tokens": Trial(2, needs={**VALID, "eval.replies": 1}),
    "eval.benchmarks": Trial(["arc_easy"], unseen=BENCHMARKS),
    "eval.benchmark_chat": Trial(True, unseen=BENCHMARKS),
    "eval.benchmark_shots": Trial(1, unseen=BENCHMARKS),
    "eval.benchmark_code": Trial(True, unseen=BENCHMARKS),
    "eval.patience": Trial(1, needs=EVALUATING),
    "export.dtype": Trial("bfloat16"),
    "export.best": Trial(True, needs=EVALUATING),
    "export.merged": Trial(False, needs=LORA),
    "guard.max_skips": Trial(1, unseen=LIMIT),
    "guard.spike_deviations": Trial(1.0, unseen=LIMIT),
    "guard.stall_seconds": Trial(60.0, unseen=LIMIT),
    "log.level": Trial("debug", unseen=REPORT),
    "log.progress": Trial(False, unseen=REPORT),
    "log.tensorboard": Trial(True),
    "log.peak_tflops": Trial(2.0, unseen=REPORT),
    **{f"wandb.{name}": Trial("a", unseen=REPORT) for name in ("project", "entity", "name", "group", "tags", "notes")},
    "wandb.mode": Trial("offline", unseen=REPORT),
    "profile.start": Trial(1, unseen=REPORT),
    "profile.steps": Trial(1, unseen=REPORT),
    "profile.torch": Trial(False, unseen=REPORT),
    "profile.nsys": Trial(True, unseen=REPORT),
    "data.train": Trial("{data}-reversed.jsonl"),
    "data.valid": Trial("{data}.jsonl"),
    "data.test": Trial("{data}.jsonl"),
    "data.valid_share": Trial(0.3),
    "data.test_share": Trial(0.3),
    "data.prompt_field": NO_COLUMN,
    "data.response_field": NO_COLUMN,
    "data.text_field": NO_COLUMN,
    "data.context_field": NO_COLUMN,
    "data.label_field": NO_COLUMN,
    "data.label_separator": Trial(",", stage={"data.train": ByTask("{data}.jsonl", {"classify": "tagged.jsonl"})}),
    "data.weight_field": NO_COLUMN,
    "data.chosen_field": NO_COLUMN,
    "data.rejected_field": NO_COLUMN,
    "data.image_field": NO_COLUMN,
    "data.ignore_columns": Trial(["text", "messages", "prompt"]),
    "data.encoding": Trial("utf-16"),
    "data.skip_bad_rows": Trial(True, stage={"data.train": "{data}-broken.jsonl"}),
    "data.max_length": Trial(16),
    "data.overlong": Trial(
        ByTask("cut", {"classify": "drop"}),
        stage={"data.max_length": ByTask(40, {"grpo": 20, "ppo": 20, "on-policy": 20})},
    ),
    "data.window": Trial(8, stage=DOCUMENTS),
    "data.document_end": Trial("<|im_end|>", stage=DOCUMENTS),
    "data.template": Trial("Well. " + tiny.CHATML),
    "data.template_kwargs": Trial({"word": "Well."}, stage={"data.template": "{{ word }}" + tiny.CHATML}),
    "data.system": Trial("Be brief."),
    "data.chat_prompts": Trial(False),
    "data.last_reply_only": Trial(True),
    "data.shuffle": Trial(False),
    "data.ramp_steps": Trial(3),
    "data.stream": Trial(True),
    "data.cache": Trial("cache", unseen=SPEED),
    "data.cache_gb": Trial(1.0, unseen=SPEED),
    "data.image_kwargs": Trial({"do_resize": False}, unseen=IMAGES),
    "data.max_image_pixels": Trial(100, unseen=IMAGES),
    "data.fetch_images": Trial(True, unseen=IMAGES),
    "data.image_root": Trial("model", unseen=IMAGES),
    "lora.rank": Trial(2),
    "lora.alpha": Trial(32.0, needs=LORA),
    "lora.targets": Trial(["v_proj"], needs=LORA),
    "lora.dropout": Trial(0.5, needs=LORA),
    "lora.variant": Trial("dora", needs=LORA),
    "lora.also_train": Trial(["norm"], needs=LORA),
    "lora.tokens": Trial(False, unseen="It needs tokens that the model lacks, which tests/model/loading has."),
    "rollout.group_size": Trial(2),
    "rollout.max_new_tokens": Trial(3),
    "rollout.temperature": Trial(0.5),
    "rollout.top_k": Trial(2),
    "rollout.top_p": Trial(0.1),
    "rollout.stop": Trial(UNEVEN_REPLIES["rollout.stop"]),
    "rollout.schema": Trial({"type": "integer"}),
    "rollout.backend": Trial("vllm", unseen=REMOTE),
    "rollout.url": Trial(SERVER["rollout.url"], unseen=REMOTE),
    "rollout.server_timeout": Trial(1.0, unseen=REMOTE),
    "rollout.server_sleeps": Trial(True, unseen=REMOTE),
    "rollout.max_gap": Trial(1.0, unseen=REMOTE),
    "rollout.workers": Trial(1, unseen=REMOTE),
    "rollout.ray_address": Trial("auto", unseen=REMOTE),
    "rollout.max_staleness": Trial(1, unseen=REMOTE),
    "rollout.tools": Trial([echo]),
    "rollout.environment": Trial(Echo),
    "rollout.max_turns": Trial(1, needs=ENVIRONMENT),
    "rollout.tool_timeout": Trial(1.0, unseen=LIMIT),
    "rollout.cache_gb": Trial(0.5, unseen=SPEED),
    "rollout.reward_timeout": Trial(60.0, unseen=LIMIT),
    "rollout.steps_per_episode": Trial(2),
    "rollout.passes": Trial(2),
    "rollout.redraws": Trial(1, stage={"reward": ByTask(equal_for_odd_prompts, {"distill": None, "on-policy": None})}),
    "rollout.skip_settled": Trial(True),
    "rollout.mask_truncated": Trial(True, stage=UNEVEN_REPLIES),
    "rollout.correction_cap": Trial(1.0, stage=REPLAY),
    "rollout.saved": Trial("nowhere"),
    "rollout.only": Trial(True),
    "rollout.agent": Trial(agent, unseen=AGENT),
    "rollout.agent_host": Trial("localhost", unseen=AGENT),
    "rollout.max_calls": Trial(1, unseen=AGENT),
    "rollout.verifiers_config": Trial({"taskset": {"count": 3}}, unseen=VERIFIERS),
    "rollout.verifiers_valid": Trial({"split": "test"}, unseen=VERIFIERS),
    "rollout.verifiers_tasks": Trial(3, unseen=VERIFIERS),
    "rollout.verifiers_concurrency": Trial(1, unseen=VERIFIERS),
    "rollout.failure_reward": Trial(-1.0, unseen=AGENT),
    "rollout.reward_each_group": Trial(
        True, stage={"reward": ByTask(batch_size_reward, {"distill": None, "on-policy": None})}
    ),
    "rollout.reuse_routing": Trial(True),
    "replay.episodes": Trial(2),
    "replay.start": Trial(2, needs=REPLAY),
    "replay.groups": Trial(1, needs=REPLAY),
    "replay.pick": Trial(first_groups, needs=REPLAY),
    "judge.rubric": Trial("Be brief.", unseen=JUDGE),
    "judge.url": Trial(SERVER["rollout.url"], unseen=JUDGE),
    "judge.reference": Trial("answer", unseen=JUDGE),
    "judge.mode": Trial("rank", unseen=JUDGE),
    "judge.concurrency": Trial(1, unseen=JUDGE),
    "sandbox.seconds": Trial(1.0, unseen=SANDBOX),
    "sandbox.memory_mb": Trial(100, unseen=SANDBOX),
    "sandbox.disk_mb": Trial(1, unseen=SANDBOX),
    "sandbox.output_mb": Trial(1.0, unseen=SANDBOX),
    "sync.method": Trial("files", unseen=REMOTE),
    "sync.every": Trial(2, unseen=REMOTE),
    "sync.bucket_mb": Trial(1.0, unseen=REMOTE),
    "sync.warmup": Trial(False, unseen=REMOTE),
    "sync.verify": Trial(0, unseen=REMOTE),
    "sync.dump": Trial(True, unseen=REMOTE),
    "dpo.beta": Trial(0.5),
    "dpo.reference": Trial("other"),
    "dpo.loss": Trial("ipo"),
    "dpo.margin": Trial(2.0, needs={"dpo.loss": "simpo"}),
    "dpo.sft_weight": Trial(0.5),
    "kto.beta": Trial(0.5),
    "kto.good_weight": Trial(2.0),
    "kto.bad_weight": Trial(2.0),
    "kto.reference": Trial("other"),
    "grpo.kl": Trial(0.5),
    "grpo.clip": Trial(0.01, stage=TWO_PASSES),
    "grpo.clip_high": Trial(9.0, stage=TWO_PASSES),
    "grpo.scale_advantages": Trial(False),
    "grpo.average": Trial("samples", stage=UNEVEN_REPLIES),
    "grpo.ratio": Trial("sample", stage=TWO_PASSES),
    "grpo.baseline": Trial("batch"),
    "grpo.loss": Trial("cispo"),
    "grpo.entropy": Trial(0.5),
    "grpo.length_penalty_tokens": Trial(6, stage=UNEVEN_REPLIES),
    "grpo.teacher": Trial("teacher"),
    "grpo.teacher_weight": Trial(0.5, needs={"grpo.teacher": "teacher"}),
    "grpo.advantages": Trial(rank_advantages),
    "ppo.kl": Trial(0.5),
    "ppo.clip": Trial(0.01, stage=TWO_PASSES),
    "ppo.value_clip": Trial(0.0, stage=TWO_PASSES),
    "ppo.value_weight": Trial(0.1),
    "ppo.gamma": Trial(0.5),
    "ppo.lam": Trial(0.5),
    "ppo.whiten": Trial(False),
    "ppo.critic": Trial("other"),
    "ppo.critic_lr_scale": Trial(0.5),
    "distill.teacher": Trial("other"),
    "distill.on_policy": Trial(ByTask(True, {"on-policy": False}), stage={"rollout.group_size": 8}),
    "distill.divergence": Trial("jsd"),
    "distill.temperature": Trial(2.0),
}
