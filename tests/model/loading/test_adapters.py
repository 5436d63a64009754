"""Any adapter that peft saves gives peft's logits, as we load it and as we export it, or is refused before training."""

import json
import shutil

import pytest
import torch
from huggingface_hub import constants
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import treadle
from treadle import SFT, InputError
from treadle.model.loading.lora import add_lora
from treadle.model.loading.source import find_model

import runs
import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft's, about tied and resized embeddings

TOKENS = torch.tensor([[*range(3, 30), 257, 258, 40]])
BOTH = ["embed_tokens", "lm_head"]
TIED, UNTIED = "llama", "qwen2"
# The base model, the tokens added to it, and the adapter's settings.
KINDS = {
    "saved-tied": (TIED, 0, {"modules_to_save": BOTH}),
    "saved-head": (TIED, 0, {"modules_to_save": ["lm_head", "norm"]}),
    "kept-tied": (TIED, 0, {"modules_to_save": BOTH[:1], "ensure_weight_tying": True}),
    "resized-saved": (UNTIED, 2, {"modules_to_save": BOTH}),
    "resized-frozen": (TIED, 2, {}),
    "resized-rows": (UNTIED, 2, {"trainable_token_indices": {"embed_tokens": [259, 260], "lm_head": [5, 260]}}),
    "tied-rows": (TIED, 0, {"trainable_token_indices": [257, 258]}),
    "on-tables": (TIED, 0, {"target_modules": ["q_proj", *BOTH]}),
    "on-tied-tables": (TIED, 0, {"target_modules": ["q_proj", "embed_tokens"], "ensure_weight_tying": True}),
    "dora": (
        TIED,
        0,
        {"use_dora": True, "use_rslora": True, "rank_pattern": {"q_proj": 3}, "layers_to_transform": [1]},
    ),
    "biases": (UNTIED, 0, {"bias": "all", "lora_bias": True}),
    "pissa": (UNTIED, 0, {"init_lora_weights": "pissa"}),
    "experts": ("mixtral", 0, {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
}


def logits(model):
    return model.eval()(TOKENS).logits.detach()


def base(folder, added=0):
    model = AutoModelForCausalLM.from_pretrained(folder)
    if added:
        model.resize_token_embeddings(tiny.VOCABULARY + added, mean_resizing=False)
    return model


def peft_adapter(folder, start, added=0, **settings):
    """Saves an adapter whose every trained weight has moved, with peft alone."""
    config = LoraConfig(**{"r": 2, "target_modules": ["q_proj"], "task_type": "CAUSAL_LM"} | settings)
    model = get_peft_model(base(start, added), config)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_gives_pefts_logits_as_loaded_and_as_exported(tmp_path, kind):
    family, added, settings = KINDS[kind]
    start = tiny.save(tmp_path / "base", family)
    adapter = peft_adapter(tmp_path / "adapter", start, added, **settings)
    expected = logits(PeftModel.from_pretrained(base(start, added), adapter))
    torch.testing.assert_close(logits(find_model(str(adapter)).load(torch.float32)), expected, atol=1e-4, rtol=0)

    options, spy = runs.options(SFT, adapter, tmp_path / "run", steps=2, lora={"rank": 2}), runs.Gradients()
    treadle.train(options, callbacks=[spy])
    trained = logits(spy.engine.models["policy"].model)
    assert (trained - expected).abs().max() > 1e-3
    for model in (
        PeftModel.from_pretrained(base(start, added), options.out / "adapter"),
        PeftModel.from_pretrained(base(start, added), treadle.export(options.out, tmp_path / "to", adapter=True)),
        base(options.out / "model"),
    ):
        torch.testing.assert_close(logits(model), trained, atol=1e-4, rtol=0)


def test_lora_on_the_embedding_trains(llama, tmp_path):
    options = runs.options(SFT, llama, tmp_path, steps=2, lora={"rank": 2, "targets": ["q_proj", "embed_tokens"]})
    treadle.train(options)
    merged = base(tmp_path / "model")
    assert not torch.equal(merged.get_input_embeddings().weight, base(llama).get_input_embeddings().weight)
    adapted = PeftModel.from_pretrained(base(llama), tmp_path / "adapter")
    torch.testing.assert_close(logits(adapted), logits(merged), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"layer_replication": [[0, 2], [1, 2]]}, "uses layer_replication"),
        ({"alora_invocation_tokens": [5]}, "uses alora_invocation_tokens"),
        ({"init_lora_weights": "pissa_niter_2"}, "uses init_lora_weights pissa_niter_2"),
        ({"lora_bias": True}, "adds a bias"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused_before_training(llama, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        treadle.train(runs.options(SFT, peft_adapter(tmp_path / "a", llama, **settings), tmp_path / "run", steps=1))
    assert not (tmp_path / "run").exists()


def test_an_adapter_of_another_method_with_weights_missing_or_without_its_base_is_refused(llama, tmp_path):
    get_peft_model(base(llama), IA3Config(task_type="CAUSAL_LM")).save_pretrained(tmp_path / "ia3")
    with pytest.raises(InputError, match="IA3 adapter"):
        find_model(str(tmp_path / "ia3"))
    start = shutil.copytree(llama, tmp_path / "base")
    file = peft_adapter(tmp_path / "adapter", str(start)) / "adapter_model.safetensors"
    save_file({key: t.clone() for key, t in load_file(file).items() if ".1." not in key}, file)
    with pytest.raises(InputError, match="lacks 2 weights"):
        find_model(str(file.parent)).load(torch.float32)
    shutil.rmtree(start)
    with pytest.raises(InputError, match="needs its base model"):
        find_model(str(file.parent))


def test_a_hub_adapter_with_a_config_json_is_an_adapter_and_has_its_own_tokenizer(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--some--adapter"
    snapshot = peft_adapter(repository / "snapshots" / ("1" * 40), llama)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("1" * 40)
    shutil.copy(f"{llama}/config.json", snapshot)
    tiny.tokenizer("Own. " + tiny.CHATML).save_pretrained(snapshot)
    (snapshot / "generation_config.json").write_text(json.dumps({"eos_token_id": [10, 258]}))
    expected = logits(PeftModel.from_pretrained(base(llama), snapshot))
    for name in ("some/adapter", str(snapshot)):
        source = find_model(name)
        model = source.load(torch.float32)
        assert source.tokenizer().chat_template.startswith("Own. ") and model.generation_config.eos_token_id == [
            10,
            258,
        ]
        torch.testing.assert_close(logits(model), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("kind", "layer"), [("deepseek_v4", "o_a_proj"), ("llama4_text", "router")])
def test_a_linear_layer_with_another_kind_of_output_gets_no_adapter(kind, layer):
    model = tiny.of_family(kind)
    with pytest.raises(InputError, match=f"{layer} is not a plain linear layer"):
        add_lora(model, treadle.LoraOptions(2, targets=layer))
    add_lora(model, treadle.LoraOptions(2))
    assert model(TOKENS).logits.isfinite().all() and not any(f"{layer}.lora_" in name for name in model.state_dict())
