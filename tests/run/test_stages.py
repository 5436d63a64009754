"""Whatever takes the result of a run gets the model that the run ended with."""

import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

import treadle
from treadle import DPO, KTO, SFT, Distill, InputError, RewardModel
from treadle.checkpoint.restore import find_source
from treadle.commands.loaded_model import LoadedModel
from treadle.data.sample import Example
from treadle.model.loading.erasing import quantizing_would_erase
from treadle.model.loading.trained import load_trained
from treadle.model.quantized import is_quantized
from treadle.rollout.rewards.model import FrozenRewardModel

import ranks
import runs
import tiny
import tiny_vision

ROWS = runs.chats(3)
LORA = {"lora": {"rank": 4}}
WAYS = {"full": {}, "lora": LORA, "nf4": LORA | {"quantize": "nf4"}, "int8": LORA | {"quantize": "int8"}}
RESULTS = ("run", "model", "adapter", "checkpoint")
CLOSE = {"abs": 1e-4}


@dataclass
class Stage:
    options: treadle.SFT
    first_loss: float
    last_loss: float

    def result(self, name):
        out = self.options.out
        return {"run": out, "checkpoint": max(out.glob("checkpoints/step-*"))}.get(name, out / name)


def stage(model, out, rows=ROWS, steps=4, lr=2e-3, **settings):
    """At this rate the loss falls by tenths, and no weight moves by half a step of nf4."""
    data = {"valid": rows} | settings.pop("data", {})
    settings |= {"steps": steps, "data": data, "eval": {"before_training": True}}
    options = runs.options(SFT, model, out, rows, optim={"lr": lr, "schedule": "constant"}, **settings)
    treadle.train(options)
    losses = runs.column(out, "eval/loss")
    return Stage(options, first_loss=losses[0], last_loss=losses[-1])


def stock_loss(model, tokenizer, rows=ROWS):
    """The mean loss of the replies and their end tokens, by the model's own forward pass."""
    total = 0
    count = 0
    for row in rows:
        chat = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        reply = tokenizer.encode(row["completion"] + "<|im_end|>")
        logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1].float()
        total += torch.nn.functional.cross_entropy(logits, torch.tensor(reply), reduction="sum").item()
        count += len(reply)
    return total / count


def served(result, precision="float32"):
    """The model and the tokenizer that `generate` and `serve` sample from."""
    loaded = LoadedModel(result, "cpu", precision)
    return loaded.sampler._model, loaded.tokenizer


def save_wide(folder, kind="qwen2"):
    return tiny.save(folder, kind, hidden_size=64, intermediate_size=128)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return save_wide(tmp_path_factory.mktemp("wide"))


@pytest.fixture(scope="module")
def qlora(wide, tmp_path_factory):
    first = stage(wide, tmp_path_factory.mktemp("stages") / "first", **WAYS["nf4"])
    assert first.last_loss < first.first_loss - 0.3
    return first


def assert_every_consumer_starts_at_the_last_loss(first, name, tmp_path, **settings):
    result = first.result(name)
    expected = pytest.approx(first.last_loss, **CLOSE)
    rows = first.options.data.train
    assert stage(result, tmp_path / f"after-{name}", rows, steps=1, **settings).first_loss == expected
    evaluation = runs.options(SFT, result, None, rows, data={"valid": rows})
    assert treadle.evaluate(evaluation)["eval/loss"] == expected
    exported = treadle.export(result, tmp_path / f"export-{name}")
    if "images" in rows[0]:
        assert treadle.evaluate(replace(evaluation, model=exported))["eval/loss"] == expected
        whole = AutoModelForImageTextToText.from_pretrained(first.result("model"))
        torch.testing.assert_close(served(result)[0].state_dict(), whole.state_dict(), atol=1e-6, rtol=0)
        return
    assert (
        stock_loss(AutoModelForCausalLM.from_pretrained(exported), AutoTokenizer.from_pretrained(exported)) == expected
    )
    assert stock_loss(*served(result)) == expected


@pytest.mark.parametrize("name", ["run", "adapter"])
def test_every_consumer_of_a_qlora_run_starts_at_its_last_loss(qlora, tmp_path, name):
    assert_every_consumer_starts_at_the_last_loss(qlora, name, tmp_path, **WAYS["nf4"])


@pytest.mark.wide
@pytest.mark.parametrize("inputs", ["text", "added tokens", "images"])
@pytest.mark.parametrize("way", WAYS)
def test_every_consumer_of_every_result_starts_at_the_last_loss(wide, tmp_path, way, inputs):
    model = wide
    rows = ROWS
    settings = dict(WAYS[way])
    if inputs == "added tokens":
        model = tiny.save(
            tmp_path / "base", "llama", hidden_size=64, intermediate_size=128, vocab_size=257, eos_token_id=256
        )
        tiny.byte_tokenizer().save_pretrained(model)
        Path(model, "chat_template.jinja").unlink()
        settings["data"] = {"template": wide}
    if inputs == "images":
        model = tiny_vision.save(tmp_path / "base", "llava", hidden_size=64, intermediate_size=128)
        rows = picture_rows(tmp_path)
    first = stage(model, tmp_path / "first", rows, **settings)
    assert first.last_loss < first.first_loss - 0.05
    for name in RESULTS:
        if first.result(name).exists():
            assert_every_consumer_starts_at_the_last_loss(first, name, tmp_path, **WAYS[way])


def picture_rows(folder):
    rows = []
    for row, colour in zip(ROWS, ("red", "green", "blue"), strict=True):
        Image.new("RGB", (16, 16), colour).save(folder / f"{colour}.png")
        rows.append(row | {"images": [str(folder / f"{colour}.png")]})
    return rows


def test_three_stages_chain_through_copies_stay_quantised_and_name_the_first_base(wide, qlora, tmp_path):
    copy = shutil.copytree(qlora.result("model"), tmp_path / "copy")
    second = stage(copy, tmp_path / "second", steps=2, lora={"rank": 2}, quantize="nf4")
    assert second.first_loss == pytest.approx(qlora.last_loss, **CLOSE)
    third = stage(second.result("run"), tmp_path / "third", steps=2, **WAYS["nf4"])
    assert third.first_loss == pytest.approx(second.last_loss, **CLOSE)
    adapted = load_trained(find_source(third.result("adapter")), None)
    assert is_quantized(adapted)
    assert stock_loss(adapted, tiny.tokenizer()) == pytest.approx(third.last_loss, **CLOSE)
    for name in ("model", "adapter"):
        card = (third.result(name) / "README.md").read_text()
        assert f"**Base model:** `{Path(wide).name}`, then trained with `treadle sft` and then `treadle sft`" in card
        assert str(tmp_path) not in card + (third.result(name) / "treadle.json").read_text()


def test_a_second_stage_has_the_gradient_of_lora_on_the_merged_model_and_resumes_exactly(qlora, tmp_path):
    plain = {"optim": {"name": "sgd", "lr": 0.1, "clip_norm": 0, "schedule": "constant"}, "steps": 2, **LORA}
    merged = runs.options(DPO, qlora.result("run"), tmp_path / "merged", **plain)
    quantised = replace(merged, out=tmp_path / "quantised", quantize="nf4")
    resumed = replace(quantised, out=tmp_path / "resumed")
    for options in (merged, quantised, replace(resumed, stop_after=1), resumed):
        treadle.train(options)
    torch.testing.assert_close(runs.trained(quantised.out), runs.trained(merged.out), atol=1e-5, rtol=0)
    runs.assert_same_run(resumed.out, quantised.out)


@pytest.mark.wide
def test_a_second_stage_agrees_on_two_ranks(qlora, tmp_path):
    optim = {"name": "sgd", "lr": 0.1, "clip_norm": 0, "schedule": "constant"}
    alone = runs.options(
        DPO, qlora.result("run"), tmp_path / "alone", steps=2, optim=optim, lora={"rank": 1}, quantize="nf4"
    )
    treadle.train(alone)
    sharded = ranks.with_layout(alone, tmp_path / "sharded", dp=2)
    ranks.train_all(2, [sharded])
    torch.testing.assert_close(runs.weights(sharded.out), runs.weights(alone.out), atol=1e-5, rtol=0)


@pytest.mark.wide
def test_qlora_survives_a_stage_of_plain_lora_a_16_bit_export_and_a_model_in_memory(qlora, tmp_path):
    middle = stage(qlora.result("model"), tmp_path / "middle", steps=2, **LORA)
    after_middle = stage(middle.result("model"), tmp_path / "a", steps=1, **WAYS["nf4"])
    assert after_middle.first_loss == pytest.approx(middle.last_loss, **CLOSE)

    narrow = treadle.export(qlora.result("model"), tmp_path / "narrow", dtype="bfloat16")
    assert stage(narrow, tmp_path / "b", steps=1, **WAYS["nf4"]).first_loss == pytest.approx(qlora.last_loss, abs=0.01)

    in_memory = stage(treadle.train(qlora.options).model, tmp_path / "c", steps=1, **WAYS["nf4"])
    assert in_memory.first_loss == pytest.approx(qlora.last_loss, **CLOSE)
    assert stock_loss(*served(in_memory.result("run"))) == pytest.approx(in_memory.last_loss, **CLOSE)


def without_records(folder, to, *others):
    return shutil.copytree(folder, to, ignore=shutil.ignore_patterns("treadle.json", "qlora.tensors", *others))


def test_results_without_records_are_completed_from_their_run_or_card_or_refused(qlora, tmp_path):
    run = without_records(qlora.result("run"), tmp_path / "run")
    expected = pytest.approx(qlora.last_loss, **CLOSE)
    assert stage(run / "model", tmp_path / "second", steps=1, **WAYS["nf4"]).first_loss == expected
    assert stock_loss(*served(without_records(run / "adapter", tmp_path / "adapter"))) == expected
    for copy in (
        without_records(run / "model", tmp_path / "a"),
        without_records(run / "model", tmp_path / "b", "*.md"),
    ):
        with pytest.raises(InputError, match=r"--quantize nf4 would erase the training.*leave out --quantize"):
            stage(copy, tmp_path / "refused", **WAYS["nf4"])
    with pytest.raises(InputError, match="trained over a base model in nf4, and not in int8"):
        stage(qlora.result("adapter"), tmp_path / "refused", **WAYS["int8"])


@pytest.mark.parametrize("kind", ["nf4", "int8"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_ordinary_weights_may_be_quantised_whatever_their_distribution(kind, dtype):
    model = tiny.model("qwen2", hidden_size=64, intermediate_size=128).requires_grad_(False)
    draws = (torch.randn_like, torch.rand_like, lambda like: torch.randn_like(like) ** 5, torch.zeros_like)
    for draw in draws:
        for weight in model.parameters():
            weight.data = draw(weight.float()).to(dtype)
        assert not quantizing_would_erase(model, kind, history=None)


def test_a_quantised_teacher_and_reference_are_the_trained_model(qlora, tmp_path):
    model = qlora.result("model")
    for name in ("model", "adapter"):
        other = str(qlora.result(name))
        options = runs.options(
            DPO, model, None, quantize="nf4", data={"valid": runs.pairs(3)}, dpo={"reference": other}
        )
        assert treadle.evaluate(options)["eval/chosen"] == pytest.approx(0, **CLOSE)
    distill = runs.options(Distill, model, None, quantize="nf4", data={"valid": ROWS}, distill={"teacher": str(model)})
    assert treadle.evaluate(distill)["eval/loss"] == pytest.approx(0, **CLOSE)


def test_a_quantised_reward_model_gives_the_trained_scores_from_every_result(qlora, tmp_path):
    out = tmp_path / "reward"
    treadle.train(runs.options(RewardModel, qlora.result("adapter"), out, steps=3, optim={"lr": 2e-3}, **WAYS["nf4"]))

    def scores(source, quantization):
        settings = {"device": torch.device("cpu"), "check_stop": lambda: None, "offload": False, "commits": {}}
        model = FrozenRewardModel(str(source), quantization=quantization, **settings)
        result = model.score([Example(id=0, samples=(), prompt="red")] * 2, ["yes cat", "no dog"])
        return result, model

    expected, _ = scores(without_records(out / "model", tmp_path / "plain", "*.md"), None)
    for source in (out, out / "adapter", max(out.glob("checkpoints/step-*"))):
        actual, model = scores(source, "nf4")
        assert actual == pytest.approx(expected, abs=1e-5) and is_quantized(model._model)
    assert scores(tmp_path / "plain", "nf4")[0] == pytest.approx(expected, abs=1e-6)
    evaluation = runs.options(RewardModel, out / "adapter", None, data={"valid": runs.pairs(3)})
    assert treadle.evaluate(evaluation) == pytest.approx(treadle.evaluate(replace(evaluation, model=out / "model")))
    _, whole = scores(out, None)
    assert whole.weight_bytes() == sum(tensor.nbytes for tensor in runs.weights(out).values())


@pytest.mark.parametrize(
    ("task", "way"),
    [
        (DPO, "nf4"),
        pytest.param(KTO, "full", marks=pytest.mark.wide),
        pytest.param(DPO, "lora", marks=pytest.mark.wide),
    ],
)
def test_an_evaluation_takes_the_reference_of_the_run(wide, tmp_path, task, way):
    options = runs.options(task, wide, tmp_path / "run", steps=2, **WAYS[way])
    options = replace(options, data=replace(options.data, valid=options.data.train))
    final = treadle.train(options).metrics
    assert final["eval/accuracy"] != 0.5
    plain = runs.options(task, wide, None, data={"valid": options.data.train})
    for name in RESULTS:
        result = Stage(options, 0, 0).result(name)
        if result.exists():
            assert treadle.evaluate(replace(plain, model=result))["eval/loss"] == pytest.approx(
                final["eval/loss"], **CLOSE
            )
    with pytest.raises(InputError, match=f"it would tie on every row. Pass --{options.task}.reference"):
        treadle.evaluate(plain)


def test_a_named_reference_is_found_again_unless_it_has_changed_and_may_be_in_memory(llama, tmp_path):
    reference = tiny.save(tmp_path / "reference", seed=1)
    options = runs.options(
        DPO, llama, tmp_path / "run", steps=1, data={"valid": runs.pairs(3)}, dpo={"reference": reference}
    )
    expected = pytest.approx(treadle.train(options).metrics["eval/margin"], **CLOSE)
    evaluation = runs.options(DPO, options.out, None, data={"valid": runs.pairs(3)})
    assert treadle.evaluate(evaluation)["eval/margin"] == expected
    in_memory = replace(options, out=tmp_path / "memory", dpo=treadle.DpoOptions(reference=tiny.model(seed=1)))
    assert treadle.train(in_memory).metrics["eval/margin"] == expected
    tiny.save(reference, seed=2)
    with pytest.raises(InputError, match=r"has changed since. Pass --dpo.reference"):
        treadle.evaluate(evaluation)


def test_a_young_adapter_survives_loading_in_16_bits(tmp_path):
    base = tiny.model("qwen2", hidden_size=128, intermediate_size=256).bfloat16()
    base.save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    first = stage(tmp_path / "base", tmp_path / "run", steps=1, lr=1e-4, **LORA)

    def change(model):
        pairs = zip(model.model.layers.parameters(), base.model.layers.parameters(), strict=True)
        return torch.cat([(ours.float() - start.float()).flatten() for ours, start in pairs])

    merged = AutoModelForCausalLM.from_pretrained(first.result("model"))
    update = change(merged)

    def kept_share(model):
        return (change(model) @ update / (update @ update)).item()

    assert kept_share(merged.bfloat16()) < 0.3
    for name in ("run", "model", "adapter"):
        assert kept_share(served(first.result(name), "bfloat16")[0]) == pytest.approx(1, abs=0.1)
    spy = runs.Gradients()
    treadle.train(
        runs.options(
            SFT, first.result("model"), tmp_path / "next", ROWS[:1], steps=1, batch_size=1, precision="bfloat16"
        ),
        callbacks=[spy],
    )
    assert kept_share(spy.steps[0]["policy"][0].bfloat16()) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    "kind",
    ["qwen3_5", pytest.param("gemma3", marks=pytest.mark.wide), pytest.param("idefics3", marks=pytest.mark.wide)],
)
def test_lora_on_text_leaves_a_vision_model_that_takes_images_from_every_result(tmp_path, kind):
    first = stage(tiny_vision.save(tmp_path / "base", kind), tmp_path / "run", steps=1, lr=0.05, **LORA)
    image = picture_rows(tmp_path)[0]["images"][0]
    chat = [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": "What?"}]}]
    replies = {
        name: treadle.Generator(first.result(name), device="cpu", precision="float32")(chat, max_new_tokens=6)
        for name in RESULTS[:3]
    }
    assert replies["run"] == replies["adapter"] == replies["model"]


def test_float32_tensors_of_a_bfloat16_model_keep_their_values(tmp_path):
    tiny.model().bfloat16().save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    names = [f"model.layers.{number}.input_layernorm.weight" for number in (0, 1)]
    tensors |= {name: 1 + torch.rand(32) / 1000 for name in names}
    save_file(tensors, tmp_path / "model.safetensors", metadata={"format": "pt"})
    for dtype in (None, torch.bfloat16):
        loaded = find_source(tmp_path).load(dtype)
        for name, tensor in tensors.items():
            torch.testing.assert_close(loaded.get_parameter(name).data, tensor, rtol=0, atol=0)


@pytest.mark.wide
def test_lora_asks_the_hub_for_no_kernel(llama, tmp_path):
    program = f"""
import kernels, treadle
asked = []
kernels.get_kernel = lambda *args, **kwargs: asked.append(args)
data = treadle.DataOptions(train={ROWS!r})
lora = treadle.LoraOptions(rank=2)
treadle.train(treadle.SFT(model={str(llama)!r}, out={str(tmp_path / "run")!r}, steps=1, data=data, lora=lora))
assert not asked
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert "gemm_4bit" not in result.stdout + result.stderr


@pytest.mark.wide
def test_a_second_stage_in_bfloat16_starts_near_the_last_loss_and_exports_as_its_checkpoint_does(qlora, tmp_path):
    second = stage(qlora.result("run"), tmp_path / "second", steps=1, precision="bfloat16", **WAYS["nf4"])
    assert second.first_loss == pytest.approx(qlora.last_loss, abs=0.02)
    exported = treadle.export(second.result("run"), tmp_path / "again" / "model")
    torch.testing.assert_close(runs.weights(exported.parent), runs.weights(second.result("run")), rtol=0, atol=0)
