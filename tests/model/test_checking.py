"""The one check of fast paths: what it finds, what it allows, and what is no verdict."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from treadle.inference.sampling import probe as sampler_probe
from treadle.model.checking import FLOAT32_MODEL, Results, agrees, objection
from treadle.model.compiled.check import check_module
from treadle.model.compiler import WrongResult
from treadle.model.parallel import stages, tensor_parallel
from treadle.model.preparing import capability_probe as probe

import ranks
import tiny

LARGE, SMALL = torch.full((1000,), 10.0), torch.full((4,), 1e-2)


def test_a_small_wrong_gradient_does_not_hide_beside_a_large_one():
    reference = Results(gradients=[LARGE, SMALL])
    assert agrees(reference, Results(gradients=[LARGE * (1 + 1e-5), SMALL * (1 + 1e-5)]), FLOAT32_MODEL)
    assert not agrees(reference, Results(gradients=[LARGE, SMALL * 1.1]), FLOAT32_MODEL)


def test_a_gradient_that_is_zero_but_for_rounding_may_differ():
    noise = torch.full((4,), 1e-7)
    assert agrees(Results(gradients=[LARGE, noise]), Results(gradients=[LARGE, -noise]), FLOAT32_MODEL)


def test_a_small_wrong_row_does_not_hide_beside_a_large_one():
    rows = torch.tensor([[1e4, 1e4], [1e-2, 1e-2]])
    assert not agrees(Results([rows]), Results([rows * torch.tensor([[1.0], [1.1]])]), FLOAT32_MODEL)


def test_logprobs_are_compared_by_their_absolute_error():
    logprobs = torch.tensor([-1e-6, -3.0, -120.0], dtype=torch.float64)
    reference = Results.of_logprobs(logprobs)
    assert agrees(reference, Results.of_logprobs(logprobs - 5e-5), FLOAT32_MODEL)
    for one in torch.eye(3):
        assert not agrees(reference, Results.of_logprobs(logprobs - 2e-4 * one), FLOAT32_MODEL)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("part", ["outputs", "gradients"])
def test_only_a_reference_on_a_runs_own_inputs_may_overflow(value, part):
    finite = Results([SMALL], [SMALL])
    overflowed = Results(**{"outputs": [SMALL], "gradients": [SMALL], part: [SMALL * value]})
    assert agrees(overflowed, finite, FLOAT32_MODEL, may_overflow=True)
    assert not agrees(overflowed, finite, FLOAT32_MODEL)
    assert not agrees(finite, overflowed, FLOAT32_MODEL, may_overflow=True)


def test_a_few_tokens_that_change_their_expert_do_not_excuse_a_quarter_of_them():
    def routed(hidden):
        return torch.where(hidden[..., :1] > hidden[..., 1:2], hidden, -hidden)

    def every_fourth_wrong(hidden):
        return torch.where(torch.arange(4000)[:, None] % 4 == 0, -routed(hidden), routed(hidden))

    hidden = torch.randn(1, 4000, 8, generator=torch.Generator().manual_seed(1)).bfloat16()
    with pytest.raises(WrongResult):
        check_module(every_fourth_wrong, routed, hidden, [])


def verdict_where_only_the_first_rank_is_wrong():
    weight = distribute_tensor(torch.ones(2), init_device_mesh("cpu", (2,)), [Shard(0)])
    calls = []

    def stock(hidden):
        calls.append(dist.all_reduce(torch.ones(1)))
        return 2 * hidden

    try:
        check_module(lambda hidden: stock(hidden) * (1 + (dist.get_rank() == 0)), stock, torch.ones(1, 5, 4), [weight])
    except WrongResult:
        calls.append("wrong")
    everyones = [None, None]
    dist.all_gather_object(everyones, calls)
    return everyones


def test_ranks_that_share_a_layer_run_it_equally_often_and_reach_one_verdict():
    assert ranks.together(2, verdict_where_only_the_first_rank_is_wrong) == [[None, None, None, "wrong"]] * 2


def test_the_samplers_float16_attention_may_not_be_off_by_a_hundredth():
    kernel_probe = pytest.importorskip("treadle.inference.sampling.runners.cuda.probe")  # it needs Triton
    expected = torch.ones(3, 2, 64, dtype=torch.float64)
    assert kernel_probe._outputs_agree(expected, expected * 1.001, torch.float16)
    assert not kernel_probe._outputs_agree(expected, expected * 1.01, torch.float16)


def test_an_objection_names_its_cause():
    def raising(error):
        def trial():
            raise error

        return trial

    assert objection(lambda: True, "it differs", "it fails") is None
    assert objection(lambda: False, "it differs", "it fails") == "it differs"
    assert objection(raising(ValueError("no kernel\nmore")), "it differs", "it fails") == "it fails (no kernel)"
    refusing = raising(NotImplementedError("it has sinks"))
    assert objection(refusing, "it differs", "it fails", refusals=(NotImplementedError,)) == "it has sinks"


@pytest.mark.parametrize(
    ("module", "inside", "verdict"),
    [
        (probe, "agrees", lambda model: probe._probe(model, model.device)),
        (stages, "tiny_model", stages.runs_in_stages),
        (tensor_parallel, "tiny_model", tensor_parallel.takes_split_sequence),
        (sampler_probe, "tiny_model", sampler_probe.stock_cache_is_right),
        (sampler_probe, "tiny_model", lambda model: sampler_probe.why_not_paged(model, model.device)),
    ],
    ids=["capabilities", "stages", "split sequence", "stock cache", "sampler"],
)
def test_running_out_of_memory_is_no_verdict(monkeypatch, module, inside, verdict):
    def run_out(*args, **kwargs):
        raise torch.OutOfMemoryError("out of memory")

    monkeypatch.setattr(module, inside, run_out)
    with pytest.raises(torch.OutOfMemoryError):
        verdict(tiny.model())
