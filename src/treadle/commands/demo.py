"""Runs `treadle demo`: a short run of GRPO on generated data, which teaches a model to name the last of five words."""

import random
import re
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

import treadle
from treadle.data.formats.messages import Message
from treadle.engine.options import Device
from treadle.report import jsonl
from treadle.report.metrics_file import METRICS

_WORDS = """apple river stone cloud tiger bread chair green music paper horse lemon train ocean piano candle window
garden rabbit silver forest bottle pencil monkey winter castle orange bridge flower doctor""".split()  # noqa: SIM905
_MAX_NEW_TOKENS = 12
_SHOWN_QUESTIONS = 6


def questions(count: int, seed: int) -> list[dict[str, Any]]:
    """Return rows that each ask for the last of five random words. The column `words` is for the reward function."""
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        words = rng.sample(_WORDS, 5)
        question = f"What is the last word in this list: {', '.join(words)}? Answer with that word only."
        rows.append({"prompt": [{"role": "user", "content": question}], "words": words})
    return rows


def last_word(completions: list[list[Message]], words: list[list[str]], **columns: object) -> list[float]:
    """Reward each reply with 1 if it names the last word of its list and no other word of it, and otherwise with 0."""
    rewards = []
    for completion, listed in zip(completions, words, strict=True):
        is_right = _names_only_the_last(completion[-1]["content"], listed)
        rewards.append(1.0 if is_right else 0.0)
    return rewards


def demo(model: str, out: str | None, steps: int, device: Device) -> treadle.Result:
    """Train the model, and print some of its answers and its accuracy from before and after."""
    held_out = questions(100, seed=1)
    train = [row for row in questions(1000, seed=0) if row not in held_out]
    options = treadle.GRPO(
        model=model,
        out=out,
        steps=steps,
        device=device,
        parallel=treadle.ParallelOptions(dp=1),
        batch_size=2,
        reward=last_word,
        data=treadle.DataOptions(train=train, valid=held_out),
        optim=treadle.OptimOptions(lr=2e-5, schedule="linear"),
        rollout=treadle.RolloutOptions(group_size=8, max_new_tokens=_MAX_NEW_TOKENS),
        eval=treadle.EvalOptions(before_training=True),
    )
    result = treadle.train(options)
    if result.finished:
        _print_comparison(result.folder, starting_model=model, rows=held_out[:_SHOWN_QUESTIONS], device=device)
    return result


def _names_only_the_last(reply: str, words: list[str]) -> bool:
    words_in_reply = set(re.findall(r"[a-z]+", reply.lower()))
    return words_in_reply.intersection(words) == {words[-1]}


def _print_comparison(run: Path, *, starting_model: str, rows: list[dict[str, Any]], device: Device) -> None:
    answers_before = _answers_of(starting_model, rows, device)
    answers_after = _answers_of(run / "model", rows, device)
    table = Table("Which word is last?", "Before", "After")
    for row, before, after in zip(rows, answers_before, answers_after, strict=True):
        table.add_row(Text(" ".join(row["words"])), before, after)
    accuracies = [row["eval/reward"] for row in jsonl.read(run / METRICS) if "eval/reward" in row]
    summary = f"Held-out accuracy: {accuracies[0]:.0%} before, {accuracies[-1]:.0%} after."
    Console().print(table, summary, highlight=False)


def _answers_of(model: str | Path, rows: list[dict[str, Any]], device: Device) -> list[Text]:
    """Return the model's greedy answer to each row on one line, in green if it is right and in red if not."""
    generate = treadle.Generator(model, device=device)
    answers = []
    for row in rows:
        reply = generate(row["prompt"], max_new_tokens=_MAX_NEW_TOKENS, temperature=0)
        colour = "green" if _names_only_the_last(reply, row["words"]) else "red"
        answers.append(Text(" ".join(reply.split()), style=colour))
    return answers
