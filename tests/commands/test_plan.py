"""`treadle plan` needs no weights, agrees with the run that it plans, and names flags that fit."""

import json
import shlex
import shutil

import pytest
import torch
import yaml

import treadle
from treadle.cli.main import main
from treadle.errors import InputError

import runs
import tiny

EIGHT_B = {"model_type": "llama", "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336}
EIGHT_B |= {"num_hidden_layers": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192, "dtype": "bfloat16"}


def planned(capsys, *arguments):
    assert main(["plan", *arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out.splitlines()[-1])


@pytest.mark.parametrize("kind", [treadle.SFT, treadle.DPO, treadle.RewardModel, treadle.GRPO, treadle.PPO])
def test_a_folder_without_weights_gives_the_steps_and_micro_batch_of_the_real_run(llama, tmp_path, kind):
    bare = shutil.copytree(llama, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    plan = treadle.plan(runs.options(kind, bare, tmp_path / "run", lora={"rank": 2}))
    assert plan.fits and plan.step_seconds > 0 and not (tmp_path / "run").exists()
    assert ("sampling" in plan.capabilities) == (kind is not treadle.RewardModel)
    result = treadle.train(runs.options(kind, llama, tmp_path / "run", lora={"rank": 2}))
    settings = yaml.safe_load((result.folder / "config.yaml").read_text())
    assert (plan.steps, plan.micro_batch_tokens) == (result.step, settings["micro_batch_tokens"])


def test_where_it_does_not_fit_each_remedy_does(tmp_path, capsys):
    (tmp_path / "8b.json").write_text(json.dumps(EIGHT_B))
    command = ["sft", "--model", str(tmp_path / "8b.json"), "--hardware", "RTX 4090"]
    plan = planned(capsys, *command)
    assert not plan["fits"] and plan["memory"]["optimizer state"] == 8 * plan["parameters"] > 64e9
    assert [flags.split()[0] for flags in plan["remedies"]] == ["--lora.rank", "--parallel.dp"]
    for flags in plan["remedies"]:
        fitted = planned(capsys, *command, *shlex.split(flags))
        assert fitted["fits"] and fitted["micro_batch_tokens"] > 256 and fitted["peak_bytes"] < 24e9


def test_a_model_on_the_fallback_path_is_planned_and_says_what_it_lacks(tmp_path, capsys):
    plan = planned(capsys, "sft", "--model", tiny.save(tmp_path, "bloom"), "--data.max_length", "64")
    assert plan["fits"] and plan["capabilities"] == ["sharing", "sharding"]


def test_a_run_that_cannot_fit_is_refused_before_it_loads_and_unknown_hardware_by_name(tmp_path):
    huge = EIGHT_B | {"hidden_size": 65536, "num_hidden_layers": 64}
    with pytest.raises(InputError, match=r"cannot fit.*treadle plan sft"):
        treadle.train(runs.options(treadle.SFT, huge, tmp_path / "run", from_scratch=True, tokenizer="bytes"))
    with pytest.raises(InputError, match="There are: b200"):
        treadle.plan(treadle.SFT(model=huge), hardware="abacus")


@pytest.mark.parametrize("layout", [{"dp": 4, "tp": 2}, {"dp": 4, "ep": 2, "cp": 2}], ids=str)
def test_shards_are_those_of_the_real_sharding_code_on_fake_ranks(layout):
    config = tiny.model("mixtral", num_local_experts=8).config.to_dict()
    options = treadle.SFT(
        model=config, parallel=treadle.ParallelOptions(**layout), data=treadle.DataOptions(max_length=64)
    )
    plan = treadle.plan(options, hardware="h100")
    even = 4 * plan.parameters / 8
    assert even < plan.memory["weights"] < (2 if "tp" in layout else 1.02) * even  # tp leaves the experts whole
    assert not torch.distributed.is_initialized()
