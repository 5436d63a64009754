"""Every parallel layout, blind, as its first rank. The other ranks are fake."""

import subprocess
import sys

import pytest

from tests.null_gpu import blind
from tests.null_gpu.watch import watched
from tests.null_gpu.workloads import (
    CAPTURE_SYNCS,
    CORE,
    RTX_3090,
    SAMPLER_PATHS,
    SAMPLER_SYNCS,
    T4,
    TRAINING_PATHS,
    graphs,
    options,
)
from treadle import DPO, GRPO, SFT
from treadle.internals.torch import join_fake_ranks
from treadle.model.head.softmax import PATH as SOFTMAX

QLORA = {"lora": {"rank": 4}, "quantize": "nf4"}


def watched_on(ranks, kind, folder, layout, **settings):
    blind.begin()
    join_fake_ranks(0, ranks)
    return watched(options(kind, folder, parallel={"dp": 1} | layout, batch_size=2 * ranks, **settings))


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        pytest.param(8, {}, marks=CORE, id="dp 8"),
        pytest.param(2, {"activation_checkpointing": True}, marks=T4, id="two t4s"),
        pytest.param(2, QLORA, marks=[CORE, RTX_3090], id="qlora"),
        pytest.param(2, {"optim": {"name": "adamw8bit"}}, id="adamw8bit"),
    ],
)
def test_layers_compile_under_fsdp(tmp_path, ranks, settings):
    watched_on(ranks, SFT, tmp_path, {"dp": ranks}, **settings).expect(paths=TRAINING_PATHS, graphs=graphs(1))


def test_a_sharded_adapter_is_its_own_reference(tmp_path):
    watch = watched_on(2, DPO, tmp_path, {"dp": 2}, lora={"rank": 4})
    watch.expect(paths=TRAINING_PATHS, graphs=graphs(2, softmaxes=2))


def test_sharded_rl_samples_by_cuda_graphs(tmp_path):
    watch = watched_on(2, GRPO, tmp_path, {"dp": 2})
    watch.expect(paths=TRAINING_PATHS | SAMPLER_PATHS, graphs=graphs(2), syncs=SAMPLER_SYNCS | CAPTURE_SYNCS)


def test_replicas_wait_only_to_learn_which_gradients_exist(tmp_path):
    watch = watched_on(2, SFT, tmp_path, {"replicas": 2})
    watch.expect(paths=TRAINING_PATHS, graphs=graphs(1), syncs={"engine/replicas.py:finish"})


def test_layers_compile_with_offloaded_shards(tmp_path):
    watched_on(2, SFT, tmp_path, {"dp": 2, "offload": True}).expect(paths=TRAINING_PATHS, graphs=graphs(1))


@CORE
def test_layers_compile_under_tensor_parallelism(tmp_path):
    watched_on(2, SFT, tmp_path, {"tp": 2}).expect(paths=TRAINING_PATHS, graphs=graphs(1))


def test_layers_compile_on_a_pipelines_first_stage(tmp_path):
    watch = watched_on(2, SFT, tmp_path, {"pp": 2})
    watch.expect(paths=TRAINING_PATHS - {SOFTMAX}, graphs=graphs(1, softmaxes=0))


def test_context_parallelism_compiles_attention_and_the_blocks_apart(tmp_path):
    watch = watched_on(2, SFT, tmp_path, {"cp": 2})
    watch.expect(
        paths=TRAINING_PATHS, graphs=graphs(2, softmaxes=2, attentions=2), fallbacks={"Compiling whole layers"}
    )


@CORE
@pytest.mark.parametrize("module", ["treadle.distributed.launch", "runs", "benchmarks.gpu"])
def test_no_fork_server_starts_cuda_before_it_forks(module):
    program = f"""
import importlib, os, torch
for name in importlib.import_module("{module}").PRELOAD:
    importlib.import_module(name)
if os.fork() == 0:
    torch.ones(1, device="cuda")
    os._exit(0)
assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", program], check=True)
