"""Compares how well and how soon GRPO learns in treadle and in TRL, on two tasks from reasoning-gym.

    python -m benchmarks.learning_beside_trl

Each run is saved to `--results` as it ends, so the same command continues, and `--table` only prints what is there.
Delete that file after a change of the settings or the machine. It all takes about half an hour on two cores.

There are three arms: treadle, TRL, and treadle with `--rollout.skip_settled`. All start from SmolLM2-135M-Instruct, and
make the same passes over the same pool of prompts, in an order that the seed decides. The group size, the temperature,
AdamW, its constant rate and both kinds of clipping are the same, and the loss is divided by the step's sampled tokens.
The tasks and the settings were chosen on treadle's plain arm alone.

This is how things are counted:

- A prompt is the task's question and a cue, as plain text. The task's own scorer gets the first word of the reply.
- The held-out reward is the mean score of greedy replies to questions that are not in the pool. One function computes
  it for all arms, with transformers in float32. The spread is from the lowest seed to the highest.
- A run's time is that of its training steps, the first included. Start-up, evaluations and saving are left out.
- TRL gets the fastest set-up that a short trial finds. If that has bfloat16 weights, which round small updates away,
  each seed also runs with float32 master weights, as treadle has. bfloat16 counts as TRL's best if its held-out reward
  is as high on the first seed. The targets are held against TRL's best, and the table gives the other runs too.
- TRL's final reward is the mean over the seeds. treadle has reached it at the first evaluation at which its own mean is
  as high, with no interpolation. The share of time is treadle's mean time until then, over TRL's mean time in all.
- `skip_settled` saves 1 - (its generated tokens) / (the plain arm's), over all seeds. It makes as many passes over the
  pool, and so fewer steps. The saving counts only if its mean reward is at least that of the plain arm's lowest seed.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks.beside_peers import machine
from benchmarks.beside_peers.sides import torch_peers
from benchmarks.beside_peers.trial import in_own_process

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEEDS = (0, 1, 2)
POOL_SIZE = 32
HELD_OUT_SIZE = 128
EPOCHS = 5
BATCH_SIZE = 4
GROUP_SIZE = 4
SAMPLES_IN_STEP = BATCH_SIZE * GROUP_SIZE
STEPS_IN_EPOCH = POOL_SIZE // BATCH_SIZE
NEW_TOKENS = 5
TEMPERATURE = 0.7
LR = 2e-5
CLIP = 0.2
CLIP_NORM = 1.0
TRIAL_STEPS = 3  # The first of them is a warm-up.
EVALUATION_BATCH_SIZE = 32


@dataclass(frozen=True, kw_only=True)
class Task:
    """A dataset of reasoning-gym, by its name there."""

    name: str
    difficulty: dict  # These are the dataset's own settings.
    cue: str  # This follows the question, so that the reply can begin with the answer.

    def dataset(self):
        import reasoning_gym

        return reasoning_gym.create_dataset(self.name, seed=0, size=100_000, **self.difficulty)

    def split(self):
        """Return the entries of the pool and the held-out ones. No question occurs twice among them."""
        entries = {}
        for entry in self.dataset():
            entries.setdefault(entry["question"], entry)
            if len(entries) == POOL_SIZE + HELD_OUT_SIZE:
                break
        shuffled = list(entries.values())
        random.Random(0).shuffle(shuffled)  # Repeats are dropped, so the early entries have more of the easy questions.
        return shuffled[:POOL_SIZE], shuffled[POOL_SIZE:]

    def prompt(self, entry):
        return entry["question"].strip() + self.cue

    def training_rows(self, seed):
        pool, _ = self.split()
        random.Random(seed).shuffle(pool)
        return [{"prompt": self.prompt(entry), "answer": entry["answer"]} for entry in pool]

    def scores(self, replies, answers):
        dataset = self.dataset()
        scores = []
        for reply, answer in zip(replies, answers, strict=True):
            scores.append(dataset.score_answer(first_word(reply), {"answer": answer}))
        return scores


TASKS = [
    Task(name="chain_sum", difficulty={"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 2}, cue=""),
    Task(name="needle_haystack", difficulty={"min_num_statements": 2, "max_num_statements": 3}, cue=" Name:"),
]


def first_word(reply):
    words = reply.split()
    if not words:
        return ""
    return words[0].strip('.,"')


def held_out_reward(task, weights=None):
    """Return the mean score of greedy replies from the model with these weights, or else from the starting model."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(machine.device())
    if weights is not None:
        model.load_state_dict(weights)
    _, entries = task.split()
    entries.sort(key=lambda entry: len(entry["question"]))  # This saves padding.
    replies = []
    for start in range(0, len(entries), EVALUATION_BATCH_SIZE):
        prompts = [task.prompt(entry) for entry in entries[start : start + EVALUATION_BATCH_SIZE]]
        inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(model.device)
        tokens = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
        replies.extend(tokenizer.batch_decode(tokens[:, inputs.input_ids.shape[1] :], skip_special_tokens=True))
    return statistics.fmean(task.scores(replies, [entry["answer"] for entry in entries]))


def baselines(task):
    """Return the held-out reward of the starting model, and that of the best constant answer."""
    _, entries = task.split()
    answers = [entry["answer"] for entry in entries]
    constant_scores = [statistics.fmean(task.scores([guess] * len(answers), answers)) for guess in set(answers)]
    return {"start": held_out_reward(task), "constant": max(constant_scores)}


@dataclass
class Run:
    """Times the steps of one run, and keeps its evaluations."""

    step_seconds: list[float] = field(default_factory=list)
    training_rewards: list[float] = field(default_factory=list)
    generated_tokens: int = 0
    evaluations: list[dict] = field(default_factory=list)
    step_began: float = 0.0

    def begin_step(self):
        self.step_began = time.perf_counter()

    def end_step(self):
        machine.wait_for_device()
        self.step_seconds.append(time.perf_counter() - self.step_began)

    def evaluate(self, task, model):
        reward = held_out_reward(task, model.state_dict())
        self.evaluations.append({"step": len(self.step_seconds), "seconds": sum(self.step_seconds), "reward": reward})

    def reward_function(self, task):
        """Return the reward function of both trainers, which also counts what they generate."""

        def score(completions, completion_ids, answer, **columns):
            scores = task.scores(completions, answer)
            self.generated_tokens += sum(len(ids) for ids in completion_ids)
            self.training_rewards.append(statistics.fmean(scores))
            return scores

        return score


def train_treadle(task, seed, *, skip_settled):
    """Return a run of treadle. The plain arm is evaluated after every epoch, and the other only at its end."""
    import treadle
    from treadle.model.backbone import POLICY

    run = Run()

    class Measure(treadle.Callback):
        def on_start(self, trainer):
            self.model = trainer.engine.models[POLICY].model
            self.epochs = 0
            run.begin_step()

        def after_step(self, state, result):
            run.end_step()
            if state.epochs > self.epochs and (state.epochs == EPOCHS or not skip_settled):
                run.evaluate(task, self.model)
            self.epochs = state.epochs
            run.begin_step()

    with tempfile.TemporaryDirectory() as folder:
        options = treadle.GRPO(
            model=MODEL,
            out=Path(folder, "run"),
            seed=seed,
            epochs=EPOCHS,
            batch_size=BATCH_SIZE,
            data=treadle.DataOptions(train=task.training_rows(seed), shuffle=False, template="none"),
            reward=run.reward_function(task),
            rollout=treadle.RolloutOptions(
                group_size=GROUP_SIZE, max_new_tokens=NEW_TOKENS, temperature=TEMPERATURE, skip_settled=skip_settled
            ),
            grpo=treadle.GrpoOptions(clip=CLIP),
            optim=treadle.OptimOptions(lr=LR, schedule="constant", clip_norm=CLIP_NORM),
            parallel=treadle.ParallelOptions(dp=1),
            log=treadle.LogOptions(level="error"),
        )
        treadle.train(options, callbacks=[Measure()])
    return asdict(run)


def train_trl(task, seed, setup, *, is_trial=False):
    """Return a run of TRL, which is evaluated at its end. A trial has only a few steps, and no evaluation."""
    import datasets
    import transformers
    import trl

    run = Run()

    class Measure(transformers.TrainerCallback):
        def on_train_begin(self, *arguments, **keywords):
            run.begin_step()

        def on_step_end(self, *arguments, **keywords):
            run.end_step()
            run.begin_step()

    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as folder:
        config = trl.GRPOConfig(
            output_dir=folder,
            seed=seed,
            max_steps=TRIAL_STEPS if is_trial else EPOCHS * STEPS_IN_EPOCH,
            shuffle_dataset=False,
            num_generations=GROUP_SIZE,
            max_completion_length=NEW_TOKENS,
            temperature=TEMPERATURE,
            loss_type="dapo",
            epsilon=CLIP,
            beta=0.0,
            optim="adamw_torch_fused",
            learning_rate=LR,
            lr_scheduler_type="constant",
            max_grad_norm=CLIP_NORM,
            per_device_train_batch_size=setup["micro_batch"],
            gradient_accumulation_steps=SAMPLES_IN_STEP // setup["micro_batch"],
            bf16=setup["precision"] == "mixed",
            model_init_kwargs=torch_peers.loading_arguments(setup),
            cache_implementation=setup.get("cache"),
            activation_checkpointing=False,
            use_cpu=machine.device() == "cpu",
            save_strategy="no",
            report_to="none",
        )
        trainer = trl.GRPOTrainer(
            model=MODEL,
            args=config,
            train_dataset=datasets.Dataset.from_list(task.training_rows(seed)),
            reward_funcs=run.reward_function(task),
            callbacks=[Measure()],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.remove_callback(transformers.ProgressCallback)
        trainer.train()
    if not is_trial:
        run.evaluate(task, trainer.model)
    return asdict(run)


def try_trl_setups(task):
    """Return trials of TRL's set-ups, the fastest first. Each factor is varied in turn, from the best set-up so far."""
    factors = [
        [{"micro_batch": SAMPLES_IN_STEP}, {"micro_batch": GROUP_SIZE}],
        torch_peers.EAGER_ATTENTION,
        [{"cache": "static"}],
        [{"precision": "mixed"}, {"precision": "float32"}],
    ]
    trials = []
    best = {"precision": "bfloat16"}
    for changes in factors:
        for change in changes:
            run = train_trl(task, SEEDS[0], best | change, is_trial=True)
            trials.append({"setup": best | change, "seconds": statistics.fmean(run["step_seconds"][1:])})
        trials.sort(key=lambda trial: trial["seconds"])
        best = trials[0]["setup"]
    return trials


class Results:
    """The results file, which maps the name of each measurement to its value."""

    def __init__(self, file):
        self.file = file
        self.values = {}
        if file.exists():
            self.values = json.loads(file.read_text())

    def measure(self, name, function, *arguments, **keywords):
        """Return the stored value. If there is none, get it from the function, in a process of its own, and save it."""
        if name not in self.values:
            began = time.perf_counter()
            self.values[name] = in_own_process(function, *arguments, **keywords)
            partial = self.file.with_suffix(".partial")
            partial.write_text(json.dumps(self.values))
            partial.replace(self.file)
            print(f"{name} took {time.perf_counter() - began:.0f} s.", flush=True)
        return self.values[name]


def final_reward(run):
    return run["evaluations"][-1]["reward"]


def measure_trl(results, task, seed):
    """Run TRL at its best, and store that run as the arm `TRL`."""
    trials = results.measure(f"{task.name}/trials", try_trl_setups, task)
    setups = [trial["setup"] for trial in trials]
    candidates = [setups[0]]
    if setups[0]["precision"] == "bfloat16":
        candidates.append(next(setup for setup in setups if setup["precision"] != "bfloat16"))

    def run_with(setup, seed):
        return results.measure(f"{task.name}/TRL in {setup['precision']}/{seed}", train_trl, task, seed, setup)

    best = max(candidates, key=lambda setup: final_reward(run_with(setup, SEEDS[0])))  # A tie goes to the faster.
    results.measure(f"{task.name}/TRL with master weights/{seed}", dict, run_with(candidates[-1], seed))
    results.measure(f"{task.name}/TRL/{seed}", dict, run_with(best, seed), setup=best)


def measure_all(results):
    results.measure("machine", machine.describe)
    for seed in SEEDS:
        for task in TASKS:
            results.measure(f"{task.name}/baselines", baselines, task)
            results.measure(f"{task.name}/treadle/{seed}", train_treadle, task, seed, skip_settled=False)
            results.measure(f"{task.name}/skip_settled/{seed}", train_treadle, task, seed, skip_settled=True)
            measure_trl(results, task, seed)


def mean_at(runs, key, evaluation=-1):
    return statistics.fmean(run["evaluations"][evaluation][key] for run in runs)


def describe_rewards(runs):
    rewards = [final_reward(run) for run in runs]
    return f"{statistics.fmean(rewards):.1%} ({min(rewards):.1%} to {max(rewards):.1%})"


def describe_time_share(ours, theirs):
    for evaluation in range(EPOCHS):
        if mean_at(ours, "reward", evaluation) >= mean_at(theirs, "reward"):
            share = mean_at(ours, "seconds", evaluation) / mean_at(theirs, "seconds")
            return f"{share:.0%}, at step {mean_at(ours, 'step', evaluation):.0f}"
    return "not reached"


def describe_saving(skipping, plain):
    saving = 1 - sum(run["generated_tokens"] for run in skipping) / sum(run["generated_tokens"] for run in plain)
    if mean_at(skipping, "reward") < min(final_reward(run) for run in plain):
        return f"{saving:.0%}, but at a lower reward"
    return f"{saving:.0%}"


def table_column(values, task):
    """Return a task's figures by their headings, over the seeds that all three arms have finished."""
    seeds = [seed for seed in SEEDS if f"{task.name}/TRL/{seed}" in values]  # TRL is the last arm of each seed.
    if not seeds:
        return {}
    ours = [values[f"{task.name}/treadle/{seed}"] for seed in seeds]
    skipping = [values[f"{task.name}/skip_settled/{seed}"] for seed in seeds]
    theirs = [values[f"{task.name}/TRL/{seed}"] for seed in seeds]
    with_masters = [values[f"{task.name}/TRL with master weights/{seed}"] for seed in seeds]
    baseline = values[f"{task.name}/baselines"]
    steps = EPOCHS * STEPS_IN_EPOCH
    return {
        "Seeds": str(len(seeds)),
        "Held-out reward of the best constant answer": f"{baseline['constant']:.1%}",
        "Held-out reward at the start": f"{baseline['start']:.1%}",
        f"treadle after {steps} steps": describe_rewards(ours),
        f"TRL after {steps} steps": describe_rewards(theirs),
        "TRL with float32 master weights": describe_rewards(with_masters),
        "Seconds of those steps, treadle": f"{mean_at(ours, 'seconds'):.0f}",
        "Seconds of those steps, TRL": f"{mean_at(theirs, 'seconds'):.0f}",
        "Share of TRL's time to reach its reward (target: 33%)": describe_time_share(ours, theirs),
        "treadle with `skip_settled`, after as many epochs": describe_rewards(skipping),
        "Generated tokens that it saves (target: 30%)": describe_saving(skipping, ours),
        "TRL's set-up": ", ".join(f"{name} {value}" for name, value in theirs[0]["setup"].items()),
    }


def table(values):
    columns = {task.name: table_column(values, task) for task in TASKS}
    columns = {name: column for name, column in columns.items() if column}
    if not columns:
        return "No task has a run of all three arms yet."
    lines = [f"On {values['machine']}:", "", f"| | {' | '.join(columns)} |", "|---" * (len(columns) + 1) + "|"]
    for heading in next(iter(columns.values())):
        cells = [column[heading] for column in columns.values()]
        lines.append(f"| {heading} | {' | '.join(cells)} |")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--results", type=Path, default=Path("runs/learning_beside_trl.json"), help="the results file")
    parser.add_argument("--table", action="store_true", help="run nothing, and print the results so far")
    arguments = parser.parse_args()
    results = Results(arguments.results)
    if not arguments.table:
        arguments.results.parent.mkdir(parents=True, exist_ok=True)
        measure_all(results)
    print(table(results.values))


if __name__ == "__main__":
    main()
