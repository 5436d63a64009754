import pytest
import torch

from treadle import TreadleError
from treadle.engine.determinism import deterministic


@pytest.mark.parametrize(
    ("wanted", "device", "expected"),
    [(None, "cuda", True), (None, "cpu", False), (False, "cuda", False), (True, "cpu", True)],
)
def test_a_gpu_is_deterministic_by_default_and_only_during_the_run(wanted, device, expected):
    with deterministic(wanted, torch.device(device)):
        assert torch.are_deterministic_algorithms_enabled() == expected
    assert not torch.are_deterministic_algorithms_enabled()


def test_an_operation_with_no_deterministic_kernel_is_refused_with_the_flag_that_allows_it():
    refusal = pytest.raises(TreadleError, match=r"uses put_, .* --deterministic false")
    with refusal, deterministic(True, torch.device("cpu")):
        torch.zeros(2).put_(torch.tensor([0, 0]), torch.ones(2))
