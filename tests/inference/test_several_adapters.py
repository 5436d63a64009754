"""Several adapters beside one base model, in one batch. What peft computes on the stock model is the truth."""

import copy
import shutil

import pytest
import torch
from peft import PeftModel

import treadle
from treadle import fallbacks, notices
from treadle.checkpoint.restore import find_source
from treadle.commands.loaded_model import LoadedModel
from treadle.commands.serve.adapters import load_adapter
from treadle.errors import InputError
from treadle.inference.requests import Request, Sampling
from treadle.inference.sampling.runners import cuda, direct
from treadle.inference.sampling.runners.plain_form import PlainForm
from treadle.model.cpu.int8 import Int8Linear
from treadle.model.cpu.packed import PackedLinear

import decoding
import tiny
from tiny_adapters import by_peft, save_adapter, save_three

PROMPTS = [[5, 6, 7, 8, 9], [5, 6, 7, 30], [40]]


def loaded_with(base, paths, precision="float32", **settings):
    source = find_source(base)
    adapters = {name: load_adapter(name, path, source).weights for name, path in paths.items()}
    return LoadedModel(base, "cpu", precision, adapters=adapters, **settings)


def largest_gaps(sampler, models):
    """Sample the same prompts from all models at once. Return each one's largest error in a log-prob, by its name."""
    requests = [Request(prompt, seed, adapter=name) for seed, prompt in enumerate(PROMPTS) for name in models]
    replies = sampler.sample(requests, Sampling(6))
    found = dict.fromkeys(models, 0.0)
    for request, reply in zip(requests, replies, strict=True):
        gap = decoding.gaps(models[request.adapter], [request], [reply]).max().item()
        found[request.adapter] = max(found[request.adapter], gap)
    return found


def peft_models(base, paths):
    return {"": by_peft(base)} | {name: by_peft(base, path) for name, path in paths.items()}


@pytest.fixture(scope="module")
def three(llama, tmp_path_factory):
    return save_three(tmp_path_factory.mktemp("adapters"), llama)


def test_adapters_share_every_pass_and_no_keys_and_each_gives_pefts_log_probs(llama, three, monkeypatch):
    sampler = loaded_with(llama, three).sampler
    models = peft_models(llama, three)
    passes = decoding.count_passes(monkeypatch)
    with fallbacks.recording_paths() as paths:
        assert max(largest_gaps(sampler, models).values()) < 1e-4
    assert direct.PATH in paths
    assert passes == [4 * 7] + [12] * 5  # Each of the four models computes the three prompts' seven tokens.
    with sampler.keeping_cache():  # Later prompts find the nodes that other adapters have left.
        for name, model in models.items():
            assert largest_gaps(sampler, {name: model})[name] < 1e-4
    with pytest.raises(InputError, match="the adapter other, which the sampler does not have"):
        sampler.sample([Request([1], 0, adapter="other")], Sampling(1))


@pytest.mark.parametrize(
    ("kind", "targets"),
    [("gemma2", "all-linear"), ("gpt2", "all-linear"), ("mixtral", ["v_proj"]), ("mamba", ["in_proj", "x_proj"])],
)
def test_adapters_work_in_families_that_run_their_own_forward(kind, targets, tmp_path):
    base = tiny.save(tmp_path / "base", kind)
    paths = {name: save_adapter(tmp_path / name, base, seed, target_modules=targets) for seed, name in enumerate("ab")}
    assert max(largest_gaps(loaded_with(base, paths).sampler, peft_models(base, paths)).values()) < 1e-4


@pytest.mark.parametrize("packs", [False, True])
def test_adapters_work_in_bfloat16_with_plain_and_with_packed_weights(llama, three, monkeypatch, packs):
    monkeypatch.setattr("treadle.model.cpu.packed.is_usable", lambda dtype: packs)
    # Few CPUs multiply packed weights, so only that one call is replaced. The layers are still stacked and packed.
    monkeypatch.setattr(PackedLinear, "pack", lambda layer, matrix: setattr(layer, "_packed", matrix.clone()))
    monkeypatch.setattr("treadle.model.cpu.packed.linear_with_packed_weight", torch.nn.functional.linear)
    sampler = loaded_with(llama, three, "bfloat16").sampler
    assert PlainForm.of(sampler._model).packs == packs
    models = peft_models(llama, three)
    assert max(largest_gaps(sampler, models).values()) < 0.05
    without_adapters = largest_gaps(sampler, dict.fromkeys(three, models[""]))
    assert min(without_adapters.values()) > 0.15


def test_adapters_add_to_the_int8_weights(tmp_path):
    base = tiny.save(tmp_path / "base", "qwen2", hidden_size=64, intermediate_size=64, num_key_value_heads=4)
    paths = save_three(tmp_path, base)
    sampler = loaded_with(base, paths, quantize="int8").sampler
    rounded = by_peft(base)
    for layer in rounded.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = Int8Linear(layer.weight, None).weight
    models = {name: PeftModel.from_pretrained(copy.deepcopy(rounded), path) for name, path in paths.items()}
    assert max(largest_gaps(sampler, {"": rounded, **models}).values()) < 1e-4


def test_a_gpu_samples_adapters_without_its_graphs_and_says_so(llama, three, monkeypatch, caplog):
    monkeypatch.setattr(cuda, "DEVICES", ("cpu",))
    with notices.scope():
        gaps = largest_gaps(loaded_with(llama, three).sampler, peft_models(llama, three))
    assert max(gaps.values()) < 1e-4
    assert "Triton decoding is not used: its graphs cannot choose an adapter for each row" in caplog.text


@pytest.fixture(scope="module")
def run(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    data = tiny.write_jsonl(folder / "chats.jsonl", [{"messages": chat}] * 4)
    settings = {
        "lora": treadle.LoraOptions(rank=3),
        "optim": treadle.OptimOptions(lr=0.05),
        "steps": 2,
        "batch_size": 2,
    }
    treadle.train(treadle.SFT(model=llama, data=treadle.DataOptions(train=data), out=str(folder / "run"), **settings))
    return folder / "run"


def test_a_run_its_checkpoint_and_its_adapter_are_the_same_adapter_also_on_a_copy_of_the_base(llama, run, tmp_path):
    (checkpoint,) = run.glob("checkpoints/step*")
    paths = {"run": run, "checkpoint": checkpoint, "adapter": run / "adapter"}
    sampler = loaded_with(shutil.copytree(llama, tmp_path / "copy"), paths).sampler
    assert max(largest_gaps(sampler, dict.fromkeys(paths, by_peft(llama, run / "adapter"))).values()) < 1e-4
    assert largest_gaps(sampler, {"run": by_peft(llama)})["run"] > 0.1


def test_an_adapter_is_refused_on_another_base_and_so_is_a_merged_model(llama, run, three, tmp_path):
    others = [tiny.save(tmp_path / "weights", seed=1), tiny.save(tmp_path / "rotation", rope_theta=50.0), run]
    for other in others:
        for path in (run, three["all"]):
            with pytest.raises(InputError, match=f"cannot serve a .*It was trained on {llama}, whose weights are not"):
                loaded_with(other, {"a": path})
    with pytest.raises(InputError, match="holds no LoRA adapter"):
        loaded_with(llama, {"a": run / "model"})


@pytest.mark.parametrize(
    ("kind", "settings", "reason"),
    [
        ("llama", {"use_dora": True}, "it uses DoRA"),
        ("llama", {"modules_to_save": ["norm"]}, "it has whole weights"),
        ("llama", {"trainable_token_indices": [5]}, "it has trained rows"),
        ("llama", {"init_lora_weights": "pissa"}, "changes the base model's weights"),
        ("qwen2", {"target_modules": ["q_proj"], "lora_bias": True}, "adds a bias"),
        ("qwen2", {"target_modules": ["embed_tokens"]}, "not a linear layer"),
        ("mixtral", {"target_modules": [], "target_parameters": ["experts.down_proj"]}, "stacked experts"),
        ("mamba", {"target_modules": ["dt_proj"]}, "does not run its layer layers.0.mixer.dt_proj on one row"),
        ("bloom", {}, "needs the paged cache, which bloom cannot use"),
    ],
)
def test_what_cannot_be_served_exactly_is_refused_with_the_reason(kind, settings, reason, tmp_path):
    base = tiny.save(tmp_path / "base", kind)
    path = save_adapter(tmp_path / "adapter", base, **settings)
    with pytest.raises(InputError, match=reason):
        loaded_with(base, {"a": path}).sampler.sample([Request([1], 0)], Sampling(1))


def test_an_adapter_with_other_tokens_or_from_qlora_is_refused(tmp_path):
    base = tiny.save(tmp_path / "base", hidden_size=64)
    path = save_adapter(tmp_path / "adapter", base)
    history = '{"base_model": "base", "base_is_on_hub": false, "tasks": ["sft"], "lora": true, "quantize": "int8"}'
    (tmp_path / "adapter" / "treadle.json").write_text(history)
    with pytest.raises(InputError, match="it was trained over quantised weights"):
        loaded_with(base, {"a": path})
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(path)
    with pytest.raises(InputError, match="Its tokenizer has other tokens"):
        loaded_with(base, {"a": path})


def test_an_adapter_from_a_run_that_diverged_is_refused(llama, tmp_path):
    path = save_adapter(tmp_path, llama, lora_alpha=float("nan"))
    with pytest.raises(InputError, match="Its weights are not finite"):
        loaded_with(llama, {"a": path})
