import sys
from pathlib import Path

import pytest

from treadle import GRPO, InputError

import ranks
import runs


@pytest.mark.parametrize("marks", ["not wide", pytest.param("wide", marks=pytest.mark.wide)], ids=["usual", "more"])
def test_on_ray(marks):
    """With nothing but loopback, no default of Ray's can reach out."""
    file = Path(__file__).with_name("on_ray.py")
    done = ranks.isolated(sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", marks, file)
    assert " passed" in done.stdout


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rollout": {"max_staleness": 1}}, "needs something to generate while training runs"),
        ({"rollout": {"workers": 1, "max_staleness": 1}, "sync": {"every": 3}}, "max_staleness of at least 2"),
        ({"rollout": {"backend": "vllm"}}, "go together"),
        ({"rollout": {"ray_address": "auto"}}, "needs --rollout.workers"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        runs.options(GRPO, "model", None, **settings)
