"""Models, tokenizers and DataFrames that are already in memory."""

import copy
from dataclasses import replace

import pandas
import peft
import pyarrow
import pytest
import torch
from transformers import AutoModelForCausalLM

import treadle
from treadle import DPO, GRPO, PPO, SFT, InputError, RewardModel

import runs
import tiny

TOKENS = torch.arange(1, 9)[None]


def from_memory(kind, model, out, **settings):
    return runs.options(kind, model, out, **{"tokenizer": tiny.tokenizer(), "steps": 2} | settings)


@pytest.mark.parametrize(
    ("kind", "family", "dtype", "settings"),
    [
        (SFT, "llama", torch.float32, {}),
        (SFT, "gemma2", torch.bfloat16, {}),
        (DPO, "llama", torch.bfloat16, {"lora": {"rank": 2}, "precision": "bfloat16"}),
        (RewardModel, "llama", torch.float32, {"lora": {"rank": 2}}),
        (GRPO, "llama", torch.float32, {"optim": {"freeze": ["*embed_tokens*"]}}),
        (PPO, "llama", torch.float32, {"lora": {"rank": 2}}),
    ],
)
def test_a_model_in_memory_trains_as_its_folder_does_and_is_left_alone(tmp_path, kind, family, dtype, settings):
    model = tiny.model(family).to(dtype)  # which rounds its rotary constants too
    model.save_pretrained(tmp_path / "start")
    model.gradient_checkpointing_enable()
    before = copy.deepcopy(model.state_dict())
    treadle.train(from_memory(kind, tmp_path / "start", tmp_path / "folder", **settings))
    options = from_memory(kind, model, tmp_path / "memory", **settings)
    treadle.train(replace(options, stop_after=1))
    treadle.train(options)
    runs.assert_same_run(tmp_path / "memory", tmp_path / "folder")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())
    treadle.export(tmp_path / "memory", tmp_path / "again" / "model")
    torch.testing.assert_close(runs.weights(tmp_path / "again"), runs.weights(tmp_path / "folder"), rtol=0, atol=0)


def test_a_resume_refuses_other_weights_and_another_tokenizer(tmp_path):
    model = tiny.model()
    tokenizer = tiny.tokenizer()
    treadle.train(from_memory(SFT, model, tmp_path, stop_after=1))
    tokenizer.add_tokens(["<new>"])
    with pytest.raises(InputError, match="token"):
        treadle.train(from_memory(SFT, model, tmp_path, tokenizer=tokenizer))
    weight = model.model.layers[1].mlp.up_proj.weight.data
    weight[0, :2] = weight[0, :2].flip(0)
    with pytest.raises(InputError, match="the model was weights in memory"):
        treadle.train(from_memory(SFT, model, tmp_path))


def test_the_result_has_the_trained_model_of_its_own_step(tmp_path, llama):
    model = AutoModelForCausalLM.from_pretrained(llama)  # which names its tokenizer
    options = runs.options(SFT, model, tmp_path, steps=2, lora={"rank": 2})
    stopped = treadle.train(replace(options, stop_after=1))
    finished = treadle.train(options)
    adapted = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(llama), tmp_path / "adapter")
    torch.testing.assert_close(finished.model(TOKENS).logits, adapted(TOKENS).logits)
    assert type(finished.model) is type(model) and finished.model is finished.model
    treadle.export(tmp_path, tmp_path / "first", step=1)
    first = AutoModelForCausalLM.from_pretrained(tmp_path / "first")
    torch.testing.assert_close(stopped.model.state_dict(), first.state_dict(), rtol=0, atol=0)
    measured = replace(
        options, model=finished.model, lora=treadle.LoraOptions(), data=treadle.DataOptions(valid=runs.chats())
    )
    assert treadle.evaluate(measured) == treadle.evaluate(replace(measured, model=tmp_path / "model"))


def with_a_peft_adapter():
    return peft.get_peft_model(tiny.model(), peft.LoraConfig())


def with_a_frozen_layer():
    model = tiny.model()
    model.model.layers[0].requires_grad_(False)
    return model


def with_a_layer_removed():
    model = tiny.model()
    del model.model.layers[1]
    return model


@pytest.mark.parametrize(
    ("make_model", "settings", "reason"),
    [
        (tiny.model, {"parallel": {"dp": 2}}, "in this process"),
        (tiny.model, {"tokenizer": None}, "does not name its tokenizer"),
        (tiny.model, {"tokenizer": object()}, "no transformers tokenizer"),
        (tiny.model, {"from_scratch": True}, "takes a config"),
        (with_a_peft_adapter, {}, "has a peft adapter"),
        (lambda: tiny.model().to("meta"), {}, "never loaded"),
        (lambda: torch.nn.Linear(2, 2), {}, r"treadle\.fit"),
        (with_a_frozen_layer, {}, "are frozen, such as model.layers.0"),
        (with_a_layer_removed, {}, "they differ at model.layers.1"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(tmp_path, make_model, settings, reason):
    model = make_model()
    with pytest.raises(InputError, match=reason):
        treadle.train(from_memory(SFT, model, tmp_path / "run", **settings))
    assert not (tmp_path / "run").exists()


def test_a_dataframe_is_the_list_of_its_rows(tmp_path, llama):
    rows = [row | {"system": None if number % 2 else "Be brief."} for number, row in enumerate(runs.chats(4))]

    def loss(data):
        return treadle.evaluate(runs.options(SFT, llama, None, data={"train": None, "valid": data}))

    frame = pandas.DataFrame(rows, index=[7, 7, 2, 1])
    assert loss(frame) == loss(pyarrow.Table.from_pylist(rows)) == loss([frame[:1], frame[1:]]) == loss(rows)
    with pytest.raises(InputError, match="two columns named 'prompt'"):
        loss(frame.rename(columns={"completion": "prompt"}))

    numbers = pandas.DataFrame({"x": [1.0, 2.0], "y": [2.0, 4.0]})
    module = torch.nn.Linear(1, 1, bias=False, dtype=torch.float64)
    expected = ((module.weight.item() - 2) ** 2) * 2.5

    def error(model, batch):
        return (model(batch["x"][:, None])[:, 0] - batch["y"]).square().mean()

    result = treadle.fit(module, numbers, error, treadle.Fit(out=tmp_path, log=runs.QUIET, precision="float32"))
    assert result.metrics["loss"] == pytest.approx(expected)
