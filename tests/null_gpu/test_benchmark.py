"""treadle's sides of benchmarks/gpu.py at their real sizes, so that no time on a real GPU goes to a crash."""

from contextlib import suppress

import pytest

from benchmarks import gpu
from tests.null_gpu import blind, card
from tests.null_gpu.watch import Finished
from tests.null_gpu.workloads import SAMPLER_PATHS, TRAINING_PATHS
from treadle import fallbacks, notices


@pytest.mark.parametrize(
    ("title", "paths"),
    [
        ("sft", TRAINING_PATHS),
        ("lora", TRAINING_PATHS),
        ("grpo", TRAINING_PATHS | SAMPLER_PATHS),
        ("decode-64", SAMPLER_PATHS),
    ],
    ids=["sft", "lora", "grpo", "decode"],
)
def test_a_step_of_each_case_fits_an_h100_on_its_fast_paths(tmp_path, title, paths):
    def step_ended(metrics):
        assert fallbacks.paths_run() >= paths
        assert not [notice.message for notice in notices.given() if notice.kind == "fallback"]
        raise Finished

    card.skip_large_copies()
    blind.begin()
    case = gpu.CASES[title]
    with suppress(Finished):
        gpu.SIDES[case.kind]["treadle"](case, *gpu.build(case), tmp_path / "run", step_ended)
        pytest.fail("No step ended.")
    events = tmp_path / "run" / "events.jsonl"
    assert not events.exists() or '"retry"' not in events.read_text()
