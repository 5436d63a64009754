"""An export is loaded and served as the model that it came from is."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import treadle
from treadle import SFT, RewardModel, TreadleError, notices
from treadle.model.loading.tokenizer import byte_tokenizer
from treadle.model.weights.export import export_model
from treadle.model.weights.publish import publish

import runs
import tiny

TOKENS = torch.arange(3, 20)[None]


def vision_language_model(folder, tied):
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "head_dim": 32,
    }
    text = sizes | {"vocab_size": tiny.VOCABULARY, "num_key_value_heads": 2, "layer_types": ["full_attention"]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    ties = {"tie_word_embeddings": tied}
    config = transformers.Qwen3_5Config(text_config=text | ties, vision_config=vision | {"patch_size": 2}, **ties)
    transformers.Qwen3_5ForConditionalGeneration(config).save_pretrained(folder)
    weights = {key: t.clone() for key, t in load_file(folder / "model.safetensors").items()}
    save_file(weights | {"mtp.fc.weight": torch.randn(2, 2)}, folder / "model.safetensors", {"format": "pt"})
    (folder / "preprocessor_config.json").write_text('{"patch_size": 2}')
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("rank", "tied"), [(0, True), (2, False)])
def test_a_vision_language_model_keeps_its_class_its_other_weights_and_its_processor(tmp_path, rank, tied):
    start, spy = vision_language_model(tmp_path / "start", tied), runs.Gradients()
    treadle.train(runs.options(SFT, start, tmp_path / "run", steps=1, lora={"rank": rank}), callbacks=[spy])
    treadle.train(runs.options(SFT, tmp_path / "run", tmp_path / "child", steps=1, optim={"lr": 1e-9}))
    expected, before = spy.engine.models["policy"].model.eval()(TOKENS).logits, load_file(start / "model.safetensors")
    for folder in (tmp_path / "run/model", treadle.export(tmp_path / "run", tmp_path / "to"), tmp_path / "child/model"):
        after = load_file(folder / "model.safetensors")
        assert after.keys() == before.keys()
        assert all(torch.equal(after[key], before[key]) for key in before if key.startswith(("mtp", "model.visual")))
        assert json.loads((folder / "config.json").read_text())["architectures"] == ["Qwen3_5ForConditionalGeneration"]
        assert (folder / "preprocessor_config.json").read_text() == '{"patch_size": 2}'
        for loader in (transformers.AutoModelForImageTextToText, AutoModelForCausalLM):
            torch.testing.assert_close(loader.from_pretrained(folder)(TOKENS).logits, expected, atol=1e-4, rtol=0)
    if not rank:
        shutil.rmtree(start)
        with notices.scope():
            alone = AutoModelForCausalLM.from_pretrained(treadle.export(tmp_path / "run", tmp_path / "alone"))
            assert "such as a vision tower" in notices.given()[0].message
        torch.testing.assert_close(alone(TOKENS).logits, expected, atol=1e-4, rtol=0)


def test_the_files_have_one_mode_and_the_names_that_transformers_4_reads(tmp_path):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 100_000.0}
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>"]})
    export_model(tiny.model(rope_parameters=rope), tokenizer, tmp_path / "to", "bfloat16")
    assert len({file.stat().st_mode for file in (tmp_path / "to").iterdir()}) == 1
    config, settings = (json.loads((tmp_path / "to" / f"{n}.json").read_text()) for n in ("config", "tokenizer_config"))
    assert (config["rope_theta"], config["torch_dtype"]) == (100_000, "bfloat16")
    assert config["rope_scaling"] == {"rope_type": "linear", "factor": 2.0}
    assert "extra_special_tokens" not in settings and settings["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert transformers.AutoConfig.from_pretrained(tmp_path / "to").rope_parameters == rope
    assert AutoTokenizer.from_pretrained(tmp_path / "to").all_special_tokens == tokenizer.all_special_tokens


def test_config_keys_that_transformers_5_drops_come_back_from_the_original(tmp_path):
    file = tmp_path / "start" / "config.json"
    tiny.save(file.parent, "gemma3_text")
    older = {"rope_theta": 5e5, "rope_local_base_freq": 123.0}
    file.write_text(
        json.dumps({k: v for k, v in json.loads(file.read_text()).items() if k != "rope_parameters"} | older)
    )
    treadle.train(runs.options(SFT, file.parent, tmp_path / "run", steps=1))
    assert json.loads((tmp_path / "run/model/config.json").read_text()).items() >= older.items()
    ours, theirs = (transformers.AutoConfig.from_pretrained(path) for path in (tmp_path / "run/model", file.parent))
    assert ours.rope_parameters == theirs.rope_parameters


@pytest.mark.parametrize("chat", [True, False], ids=["pad-ends-the-turn", "no-spare-token"])
def test_a_padded_batch_gets_a_reward_models_own_scores_in_transformers(tmp_path, chat):
    tiny.model().save_pretrained(tmp_path / "start")
    (tiny.tokenizer() if chat else byte_tokenizer()).save_pretrained(tmp_path / "start")
    replies, user = ("Blue, and light", "No"), [{"role": "user", "content": "Sky?"}]
    rows = [{"prompt": user if chat else "Sky?", "chosen": replies[0], "rejected": replies[1]}]
    options = runs.options(RewardModel, tmp_path / "start", tmp_path / "run", rows, steps=2, data={"valid": rows})
    margin = treadle.train(options).metrics["eval/margin"]
    tokenizer = AutoTokenizer.from_pretrained(options.out / "model")
    if chat:
        chats = [[*user, {"role": "assistant", "content": reply}] for reply in replies]
        batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
        assert tokenizer.apply_chat_template(user, add_generation_prompt=True, tokenize=False).endswith("assistant\n")
    else:
        batch = tokenizer([f"Sky?{reply}{tokenizer.eos_token}" for reply in replies], padding=True, return_tensors="pt")
    chosen, rejected = AutoModelForSequenceClassification.from_pretrained(options.out / "model")(**batch).logits
    assert margin > 0.01 and (chosen - rejected).item() == pytest.approx(margin, abs=1e-4)


def test_a_disk_that_fills_under_the_tokenizer_is_one_clear_error(tmp_path, monkeypatch):
    def full(self, folder):
        raise Exception("No space left on device (os error 28)")  # as tokenizers does

    monkeypatch.setattr(type(tiny.tokenizer()), "save_pretrained", full)
    with pytest.raises(TreadleError, match=r"Cannot write .*to: No space left"):
        export_model(tiny.model(), tiny.tokenizer(), tmp_path / "to", "float32")
    assert not list(tmp_path.iterdir())


def test_nested_files_are_published_into_a_folder_that_exists(tmp_path):
    def write(scratch):
        (scratch / "a" / "b").mkdir(parents=True)
        (scratch / "a" / "b" / "c").write_text("new")

    (tmp_path / "mine").write_text("kept")
    publish(tmp_path, write)
    assert (tmp_path / "a" / "b" / "c").read_text() == "new"
    assert (tmp_path / "mine").read_text() == "kept"
