import pytest
import torch

from treadle.report.hardware import listed_flops
from treadle.report.options import LogOptions
from treadle.report.throughput import Throughput


def meter(**options):
    return {"throughput": Throughput(LogOptions(**options))}


def test_rates_are_tokens_over_device_seconds_and_survive_a_resume_on_more_devices(start):
    first = start(meter())
    first.steps(55, tokens=100, step_seconds=1.0)
    row = start(meter(), first.save(), devices=2).steps(5, tokens=600, step_seconds=1.0)[-1]
    assert row["speed/tokens_per_second"] == 300
    for span, slow_steps in (("last_10", 5), ("last_50", 45), ("run", 55)):
        expected = (slow_steps * 100 + 5 * 600) / (slow_steps + 5 * 2)
        assert row[f"speed/tokens_per_second_{span}"] == pytest.approx(expected, abs=1e-3)


def test_a_run_without_tokens_is_measured_in_samples(start):
    first = start(meter())
    first.steps(3, tokens=0)
    row = start(meter(), first.save()).step(tokens=0, step_seconds=0.5)
    assert row["speed/samples_per_second"] == 8
    assert not {"speed/tokens_per_second", "speed/mfu"} & set(row)


def test_a_step_too_short_for_the_clock_has_no_rate(start):
    assert not any(name.startswith("speed/") for name in start(meter()).step(step_seconds=0.0, flops=1))


def test_utilisation_is_model_flops_over_the_peak_of_all_devices(start):
    assert start(meter(peak_tflops=100), devices=4).step(flops=1e14, step_seconds=0.5)["speed/mfu"] == 0.5


def test_measuring_a_cpu_leaves_the_random_state_alone(start):
    before = torch.get_rng_state()
    row = start(meter()).step(flops=1e6)
    assert torch.equal(torch.get_rng_state(), before)
    assert row["speed/mfu"] > 0
    assert 0 < row["memory/host_gib"] <= row["memory/host_peak_gib"] < 100


def test_a_step_is_charged_only_its_own_time(start):
    run = start(meter(), {"timers": {"forward": 100.0, "setup/data": 5.0}})
    run.timers.totals["forward"] += 1
    first = run.step()
    run.timers.totals["forward"] += 30
    run.timers.totals["evaluate"] += 2
    run.evaluate()
    run.timers.totals["save"] += 9
    run.timers.totals["forward"] += 2
    times = [{name: row[name] for name in row if name.startswith("time/")} for row in (first, run.step())]
    assert times == [{"time/forward": 1}, {"time/forward": 2}]


@pytest.mark.parametrize(
    ("name", "flops"),
    [
        ("NVIDIA H100 80GB HBM3", 989e12),
        ("NVIDIA H100 PCIe", 756e12),
        ("NVIDIA A100-SXM4-80GB", 312e12),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA RTX A4000", None),
    ],
)
def test_a_gpu_is_known_by_whole_words_of_its_name(name, flops):
    assert listed_flops(name) == flops
