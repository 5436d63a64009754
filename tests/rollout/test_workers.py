import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from treadle import GRPO, InputError

import runs

ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def test_on_ray():
    """Ray runs in a network namespace with nothing but loopback, so that no default of its own can reach out."""
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("it needs unshare and ip, to keep Ray on loopback")
    tests = [sys.executable, "-m", "pytest", "--quiet", "--tb=short", str(Path(__file__).with_name("on_ray.py"))]
    done = subprocess.run([*ISOLATED, *tests], capture_output=True, text=True, timeout=840)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]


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
