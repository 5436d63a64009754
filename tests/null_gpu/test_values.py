"""Whole runs in values mode, which must end with the numbers of the same run on the CPU."""

import copy
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import pytest
import torch

import treadle
from tests.null_gpu import card
from tests.null_gpu.values import Values
from tests.null_gpu.workloads import CORE, T4, TOY, options, rows_with_images
from treadle import DPO, GRPO, KTO, PPO, SFT, Distill, RewardModel
from treadle.commands.verify import checks
from treadle.commands.verify.shorten import shortened
from treadle.commands.verify.trial import Trial
from treadle.distributed.launch import launch

import runs
import tiny
import tiny_vision

TOLERANCES = {"float32": 1e-4, "bfloat16": 0.03, "float16": 0.03}  # as in tests/gpu


@contextmanager
def values():
    """Enter values mode. It turns off the three paths that are Triton's kernels."""
    from treadle.inference.sampling.runners import cuda
    from treadle.model.attention import flex, flex_probe
    from treadle.model.recurrent import fla

    why_not = "Triton's kernels give no values on the null GPU"
    cuda.DEVICES = ()
    flex_probe._probe = lambda kernel: flex.Verdict(why_not=why_not)
    fla._why_not = lambda rule, plain: why_not
    with Values():
        yield


def short(kind, folder, *model, **settings):
    rows = runs.options(kind, "any", folder, **{"distill": {"teacher": "any"}} if kind is Distill else {}).data.train
    plain = {"name": "sgd", "lr": 0.01, "schedule": "constant"}
    return options(kind, folder, *model, **{"data_rows": rows, "steps": 2, "compile": False, "optim": plain} | settings)


def assert_like_the_cpus(found, on_cuda):
    on_cpu = replace(on_cuda, out=f"{on_cuda.out} on the cpu", device="cpu", parallel=treadle.ParallelOptions(dp=1))
    expected = treadle.train(on_cpu).metrics
    for name in ("loss", "grad_norm"):
        assert found[name] == pytest.approx(expected[name], rel=TOLERANCES[on_cuda.precision], abs=1e-6), name


def train_with_values(on_cuda):
    with values():
        found = treadle.train(on_cuda).metrics
    assert card.launches()
    return found


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        pytest.param(SFT, {"precision": "bfloat16"}, marks=CORE),
        pytest.param(DPO, {"precision": "bfloat16", "offload": True}, marks=CORE),
        pytest.param(SFT, {"precision": "float16", "lora": {"rank": 4}}, marks=T4),
        (SFT, {"precision": "float32", "lora": {"rank": 4}, "quantize": "int8"}),
        (KTO, {"precision": "float32"}),
        (RewardModel, {"precision": "float32"}),
        (GRPO, {"precision": "float32", "grpo": {"kl": 0.1}}),
        (PPO, {"precision": "float32"}),
    ],
    ids=lambda value: getattr(value, "task", None) or " ".join(map(str, value.values())),
)
def test_every_task_ends_with_the_cpus_loss_and_gradient_norm(tmp_path, kind, settings):
    on_cuda = short(kind, tmp_path, **settings)
    assert_like_the_cpus(train_with_values(on_cuda), on_cuda)


@pytest.mark.parametrize("settings", [{}, {"lora": {"rank": 4}}, {"lora": {"rank": 4}, "quantize": "int8"}], ids=str)
def test_a_model_that_is_on_the_gpu_already_trains_as_on_the_cpu(tmp_path, settings):
    on_cpu = replace(short(SFT, tmp_path, precision="float32", **settings), tokenizer=tiny.tokenizer())
    model = tiny.model(**TOY)
    with values():
        found = treadle.train(replace(on_cpu, model=copy.deepcopy(model).cuda())).metrics
    assert_like_the_cpus(found, replace(on_cpu, model=model))


def test_a_users_own_module_ends_with_the_cpus_numbers(tmp_path):
    def fit(device):
        options = treadle.Fit(out=tmp_path / device, steps=3, device=device, precision="float32", log=runs.QUIET)
        return treadle.fit(lambda: torch.nn.Linear(3, 2), data, loss, options).metrics["loss"]

    def loss(model, batch):
        return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])

    data = [(torch.full((3,), number / 8), number % 2) for number in range(8)]
    with values():
        found = fit("cuda")
    assert found == pytest.approx(fit("cpu"), rel=1e-5)


@T4
def test_a_run_on_a_t4_resumes_to_the_same_bits_and_its_result_generates_there(tmp_path):
    alone = short(SFT, tmp_path, steps=3, lora={"rank": 4})
    resumed = replace(alone, out=tmp_path / "resumed")
    with values():
        for start in (alone, replace(resumed, stop_after=1), resumed):
            treadle.train(start)
        reply = treadle.Generator(resumed.out / "model", device="cuda")("Hello", max_new_tokens=4)
    runs.assert_same_run(resumed.out, alone.out)
    assert reply


def hybrid(folder):
    tiny.of_family("qwen3_5_text").save_pretrained(folder / "model")
    tiny.tokenizer().save_pretrained(folder / "model")
    return folder / "model"


@pytest.mark.parametrize("kind", [SFT, GRPO], ids=["sft", "grpo"])
def test_a_hybrid_ends_with_the_cpus_numbers(tmp_path, kind):
    on_cuda = short(kind, tmp_path, model=hybrid(tmp_path), precision="float32")
    assert_like_the_cpus(train_with_values(on_cuda), on_cuda)


def test_a_hybrid_in_bfloat16_is_as_near_to_float32_as_the_stock_model(tmp_path):
    """A tiny hybrid magnifies rounding so much that two right runs in bfloat16 differ by a tenth or more."""
    trial = Trial(shortened(short(SFT, tmp_path, model=hybrid(tmp_path), precision="bfloat16")))
    with values():
        finding = checks.gradient(trial, trial.observe(tmp_path / "observed"))
    stock_error = finding.bound / checks._ROUNDING_FACTOR
    assert finding.figure == pytest.approx(stock_error, rel=0.25)


@pytest.mark.parametrize(("family", "kind"), [("qwen3_vl", DPO), ("gemma3", SFT), ("llava", GRPO)])
def test_a_run_on_images_ends_with_the_cpus_numbers(tmp_path, family, kind):
    model = tiny_vision.save(tmp_path / "model", family)
    on_cuda = short(kind, tmp_path, model=model, data_rows=rows_with_images(tmp_path, kind), precision="float32")
    assert_like_the_cpus(train_with_values(on_cuda), on_cuda)


def on_a_rank(on_cuda):
    card.turn_off_cudnn()
    torch.cuda.set_device(torch.distributed.get_rank())
    return train_with_values(on_cuda)


@pytest.mark.card("h100", count=2)
@pytest.mark.parametrize(
    ("family", "layout", "settings"),
    [
        ("llama", {"dp": 2}, {"precision": "bfloat16"}),
        ("llama", {"dp": 2}, {"precision": "bfloat16", "lora": {"rank": 4}, "quantize": "int8"}),
        ("llama", {"tp": 2}, {"precision": "float32"}),
        ("llama", {"pp": 2}, {"precision": "float32"}),
        ("llama", {"cp": 2}, {"precision": "float32"}),
        ("mixtral", {"dp": 2, "ep": 2}, {"precision": "float32"}),
    ],
    ids=["dp", "dp with qlora", "tp", "pp", "cp", "ep"],
)
def test_two_real_ranks_end_with_the_numbers_of_one_cpu(tmp_path, family, layout, settings):
    """They talk over gloo, which takes CUDA tensors too."""
    on_cuda = short(SFT, tmp_path, family, parallel={"dp": 1} | layout, **settings)
    assert_like_the_cpus(launch(2, "cpu", 120, partial(on_a_rank, on_cuda)), on_cuda)
