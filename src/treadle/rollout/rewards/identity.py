"""Describes a reward in one line, so that a resume can tell whether new rewards can be compared with stored ones."""

import hashlib
import inspect
from pathlib import Path

from treadle.rollout.options import JudgeOptions
from treadle.rollout.rewards.function import RewardFunction
from treadle.rollout.rewards.items import JUDGE, judge_models, sources_and_weights
from treadle.rollout.rewards.judge.reward import read_rubric
from treadle.rollout.rewards.spec import reward_model_sources


def reward_identity(spec: object, judge: JudgeOptions) -> str:
    """Return a text for the value of `--reward`, which is the same whether its paths are relative or absolute.

    A function counts by its name and not by its code, because a run must be able to go on once a fault in it is fixed.
    """
    terms = [f"{weight:g} * {_name_of(source, judge)}" for source, weight in sources_and_weights(spec)]
    identity = " + ".join(terms)
    if judge_models(spec):
        rubric = hashlib.sha256(read_rubric(judge.rubric).encode()).hexdigest()[:16]
        identity += f", with the rubric {rubric}, the reference {judge.reference} and the mode {judge.mode}"
    return identity


def _name_of(source: object, judge: JudgeOptions) -> str:
    if inspect.isfunction(source):
        return f"{Path(source.__code__.co_filename).name}:{source.__name__}"
    if callable(source):
        return RewardFunction.from_callable(source).name
    text = str(source)
    file, separator, function = text.rpartition(".py:")
    if separator:
        return f"{Path(file).name}.py:{function}"
    if reward_model_sources(text):
        return _resolved_if_local(text)
    if judge_models(text) and not judge.url:
        return f"{JUDGE}:{_resolved_if_local(judge_models(text)[0])}"
    return text


def _resolved_if_local(model: str) -> str:
    folder = Path(model).expanduser()
    return str(folder.resolve()) if folder.is_dir() else model
