"""DoRA, rsLoRA, modules that train whole and new tokens agree with stock peft, and go with everything else."""

import math
from dataclasses import replace

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import treadle
from treadle import DPO, GRPO, PPO, SFT, InputError, LoraOptions, RewardModel
from treadle.checkpoint.restore import find_source
from treadle.cli.main import main
from treadle.model.loading.lora import add_lora
from treadle.model.preparing.build import Storage, build_model, materialize
from treadle.model.quantized import dequantize

import runs
import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft's, about tied and resized embeddings

CHAT = [{"role": "user", "content": "Sky?"}, {"role": "assistant", "content": "Blue"}]
ROWS = [{"messages": CHAT}]
TOKENS = torch.tensor([[257, *range(3, 20), 258, 40]])
TABLES = ["embed_tokens", "lm_head"]
EVERYTHING = {"rank": 2, "variant": "dora", "also_train": ["embed_tokens", "norm", "layers.1.mlp"]}
WIDE = {"hidden_size": 64, "intermediate_size": 64}  # --quantize takes only widths that 64 divides
# The family, our settings, and the same as peft's.
KINDS = {
    "dora": ("qwen2", {"variant": "dora"}, {"use_dora": True}),
    "rslora": ("llama", {"variant": "rslora"}, {"use_rslora": True, "lora_alpha": 8}),
    "tied": ("llama", {"also_train": "lm_head"}, {"modules_to_save": TABLES, "ensure_weight_tying": True}),
    "untied": ("qwen2", {"also_train": ["lm_head", "up_proj"]}, {"modules_to_save": ["lm_head", "up_proj"]}),
}
WIDE_KINDS = {
    "transposed dora": ("gpt2", {"variant": "dora"}, {"use_dora": True}),
    "tied gpt2": ("gpt2", {"also_train": "wte"}, {"modules_to_save": ["wte", "lm_head"], "ensure_weight_tying": True}),
    "scaled": ("gemma2", {"also_train": TABLES}, {"modules_to_save": TABLES, "ensure_weight_tying": True}),
    "nested": ("llama", {"also_train": ["layers.0", "mlp"]}, {"modules_to_save": ["layers.0", "layers.1.mlp"]}),
}


def logits(model):
    return model.eval()(TOKENS).logits.detach()


def stock(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def trained_weights(model):
    """Return them under names that do not depend on whether peft's wrapper holds a whole module."""
    named = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    return {name.replace(".modules_to_save.default", ""): weight for name, weight in named.items()}


@pytest.mark.parametrize("kind", [*KINDS, *(pytest.param(kind, marks=pytest.mark.wide) for kind in WIDE_KINDS)])
def test_the_gradient_is_stock_pefts_and_both_results_give_the_trained_logits(tmp_path, kind):
    family, ours, theirs = (KINDS | WIDE_KINDS)[kind]
    start = tiny.save(tmp_path / "base", family)
    lora = {"rank": 2, "tokens": False, **ours}
    options = runs.options(SFT, start, tmp_path / "run", ROWS, steps=2, lora=lora, optim={"clip_norm": 0})
    spy = runs.Gradients()
    treadle.train(options, callbacks=[spy])
    torch.testing.assert_close(logits(spy.steps[0]["policy"][0]), logits(stock(start)), atol=1e-5, rtol=0)

    model, gradient = spy.steps[-1]["policy"]
    config = LoraConfig(**{"r": 2, "lora_alpha": 4, "target_modules": "all-linear", **theirs})
    reference = get_peft_model(stock(start), config).get_base_model()
    weights = trained_weights(reference)
    assert weights.keys() == trained_weights(model).keys()
    for name, weight in trained_weights(model).items():
        weights[name].data.copy_(weight)
    ids = torch.tensor([tiny.tokenizer().apply_chat_template(CHAT)["input_ids"][:-1]])
    reference(ids, labels=ids.masked_fill(torch.arange(ids.shape[1]) < ids.shape[1] - 5, -100)).loss.backward()
    expected = torch.cat([weights[name].grad.flatten() for name in trained_weights(model)])
    torch.testing.assert_close(gradient, expected, atol=1e-5, rtol=1e-3)

    live = logits(spy.engine.models["policy"].model)
    merged = stock(options.out / "model")
    assert merged.config.tie_word_embeddings == stock(start).config.tie_word_embeddings
    for result in (merged, PeftModel.from_pretrained(stock(start), options.out / "adapter")):
        torch.testing.assert_close(logits(result), live, atol=1e-4, rtol=0)


def test_a_run_resumes_exactly_and_its_adapter_trains_on(llama, tmp_path):
    options = runs.options(SFT, llama, tmp_path / "whole", steps=2, lora=EVERYTHING, new_tokens=["blue"])
    treadle.train(options)
    resumed = replace(options, out=tmp_path / "resumed")
    treadle.train(replace(resumed, stop_after=1))
    for change in ({"variant": "plain"}, {"also_train": []}):
        with pytest.raises(InputError, match="--lora was rank 2"):
            treadle.train(replace(resumed, lora=replace(resumed.lora, **change)))
    treadle.train(resumed)
    runs.assert_same_run(resumed.out, options.out)
    trained = logits(stock(options.out / "model"))
    torch.testing.assert_close(logits(stock(treadle.export(options.out, tmp_path / "to"))), trained)

    spy = runs.Gradients()
    second = replace(options, model=options.out / "adapter", out=tmp_path / "second", steps=1)
    treadle.train(second, callbacks=[spy])
    torch.testing.assert_close(logits(spy.steps[0]["policy"][0]), trained, atol=1e-4, rtol=0)
    assert runs.trained(second.out)["policy"].keys() == runs.trained(options.out)["policy"].keys()
    with pytest.raises(InputError, match=r"--lora\.variant needs a new adapter"):
        treadle.train(replace(second, out=tmp_path / "third", lora=LoraOptions(2, variant="rslora")))


@pytest.mark.parametrize("dp", [1, pytest.param(2, marks=pytest.mark.wide)])
def test_the_reference_is_the_starting_model(llama, tmp_path, dp):
    options = runs.options(DPO, llama, tmp_path / "own", steps=3, lora=EVERYTHING, parallel={"dp": dp})
    treadle.train(options)
    treadle.train(replace(options, out=tmp_path / "named", dpo=treadle.DpoOptions(reference=llama)))
    assert runs.column(options.out, "loss") == pytest.approx(runs.column(tmp_path / "named", "loss"), rel=1e-4)


def test_a_model_in_memory_keeps_its_own_weights(llama, tmp_path):
    model = stock(llama)
    treadle.train(runs.options(SFT, model, tmp_path, steps=1, lora=EVERYTHING))
    assert torch.equal(logits(model), logits(stock(llama)))


@pytest.mark.parametrize("task", [GRPO, pytest.param(PPO, marks=pytest.mark.wide)])
def test_the_sampler_follows_all_that_trains(llama, tmp_path, task):
    spy = runs.Gradients()
    treadle.train(runs.options(task, llama, tmp_path, steps=2, lora=EVERYTHING), callbacks=[spy])
    model, _ = spy.steps[-1]["policy"]
    rollout = runs.rollouts(tmp_path)[-1]
    ids = torch.tensor([rollout["prompt_tokens"] + rollout["tokens"]])
    logprobs = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[-len(rollout["tokens"]) :, 0]
    assert rollout["logprobs"] == pytest.approx(logprobs.tolist(), abs=1e-4)


@pytest.mark.parametrize("storage", [Storage(frozen_dtype=torch.bfloat16), Storage(quantize="nf4")], ids=["16", "nf4"])
def test_new_dora_changes_nothing_over_weights_that_are_narrow_or_still_in_their_files(tmp_path, storage):
    tiny.model(**WIDE).bfloat16().save_pretrained(tmp_path)
    outputs = []
    for variant in ("plain", "dora"):
        model = build_model(find_source(tmp_path), LoraOptions(2, variant=variant), seed=0, storage=storage, lazy=True)
        materialize(model.parameters(), storage)
        dequantize(model)
        outputs.append(logits(model.float()))
    torch.testing.assert_close(*outputs, atol=1e-5, rtol=0)


@pytest.mark.wide
def test_under_qlora_the_whole_modules_stay_exact_and_the_adapter_trains_on(tmp_path):
    start = tiny.save(tmp_path / "base", **WIDE)
    options = runs.options(SFT, start, tmp_path / "run", steps=2, lora=EVERYTHING, quantize="nf4")
    spy = runs.Gradients()
    treadle.train(options, callbacks=[spy])
    first = spy.steps[0]["policy"][0]
    assert torch.equal(first.model.layers[1].mlp.up_proj.weight, stock(start).model.layers[1].mlp.up_proj.weight)
    live = logits(spy.engine.models["policy"].model)
    torch.testing.assert_close(logits(stock(options.out / "model")), live, atol=1e-4, rtol=0)

    spy = runs.Gradients()
    treadle.train(replace(options, model=options.out / "adapter", out=tmp_path / "second"), callbacks=[spy])
    torch.testing.assert_close(logits(spy.steps[0]["policy"][0]), live, atol=1e-4, rtol=0)
    with pytest.raises(InputError, match="would erase the training"):
        treadle.train(replace(options, model=options.out, out=tmp_path / "merged"))


@pytest.mark.wide
@pytest.mark.parametrize("layout", [{"dp": 2}, {"pp": 2}, {"tp": 2}], ids=["dp", "pp", "tp"])
def test_any_layout_trains_alike(llama, tmp_path, layout):
    lora = EVERYTHING | {"variant": "rslora" if "tp" in layout else "dora"}
    options = runs.options(SFT, llama, tmp_path / "one", steps=2, lora=lora, new_tokens=["blue"], optim={"name": "sgd"})
    treadle.train(options)
    treadle.train(replace(options, out=tmp_path / "two", parallel=treadle.ParallelOptions(**layout)))
    torch.testing.assert_close(runs.weights(tmp_path / "two"), runs.weights(options.out), atol=1e-6, rtol=1e-5)


@pytest.mark.wide
@pytest.mark.parametrize("also_train", ["norm", "embed_tokens"])
def test_verify_passes(llama, tmp_path, also_train):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", runs.chats())
    flags = f"--lora.rank 2 --lora.variant dora --lora.also_train {also_train} --new_tokens blue --precision float32"
    assert main(["verify", "sft", "--model", llama, "--data.train", data, *flags.split()]) == 0


@pytest.mark.wide
def test_a_reward_model_saves_its_head_beside_the_whole_modules(llama, tmp_path):
    treadle.train(runs.options(RewardModel, llama, tmp_path, steps=2, lora=EVERYTHING))
    base = AutoModelForSequenceClassification.from_pretrained(llama, num_labels=1)
    merged = AutoModelForSequenceClassification.from_pretrained(tmp_path / "model")
    torch.testing.assert_close(logits(PeftModel.from_pretrained(base, tmp_path / "adapter")), logits(merged))


@pytest.mark.wide
def test_routers_and_experts_that_train_whole_get_no_adapter(tmp_path):
    start = tiny.save(tmp_path / "base", "mixtral")
    lora = {"rank": 2, "also_train": ["layers.0.mlp", "gate"]}
    treadle.train(runs.options(SFT, start, tmp_path / "run", steps=2, lora=lora))
    names = runs.trained(tmp_path / "run")["policy"]
    assert {name.partition(".mlp.")[0][-1] for name in names if ".mlp." in name and "lora_" in name} == {"1"}
    adapted = PeftModel.from_pretrained(stock(start), tmp_path / "run" / "adapter")
    torch.testing.assert_close(logits(adapted), logits(stock(tmp_path / "run" / "model")), atol=1e-4, rtol=0)


@pytest.mark.wide
def test_a_whole_module_learns_in_bfloat16_as_it_does_in_float32(tmp_path):
    """Its weights start on the 16-bit grid, where rounding to nearest would hide such small updates."""
    tiny.model("qwen2").bfloat16().save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    gains = []
    for precision in ("float32", "bfloat16"):
        lora = {"rank": 2, "variant": "dora", "also_train": ["up_proj", "o_proj"], "tokens": False}
        optim = {"lr": 1e-5, "schedule": "constant", "lr_scale": {"lora_*": 0}}
        rows = runs.chats(8)
        options = runs.options(SFT, tmp_path / "base", tmp_path / precision, rows, lora=lora, optim=optim)
        treadle.train(replace(options, steps=8, batch_size=8, precision=precision))
        losses = runs.column(options.out, "loss")
        gains.append(losses[0] - losses[-1])
    assert gains[1] == pytest.approx(gains[0], rel=0.2)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", {"also_train": "embed"}, "'embed' is no module that can train. Choose from down_proj, embed_tokens"),
        ("llama", {"also_train": "layers"}, "'layers' is no module that can train"),
        ("llama", {"also_train": "embed_tokens", "targets": "q_proj,lm_head"}, "lm_head trains whole under"),
        ("mixtral", {"variant": "dora"}, "peft has no DoRA for them"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(family, settings, message):
    with pytest.raises(InputError, match=message):
        add_lora(tiny.model(family), LoraOptions(2, **settings))


def test_flags_that_cannot_go_together_are_refused():
    with pytest.raises(InputError, match="LoRA is off"):
        LoraOptions(also_train="norm")
    with pytest.raises(InputError, match="whole rows"):
        SFT(model="m", lora=LoraOptions(2, variant="dora"), parallel=treadle.ParallelOptions(tp=2))
    with pytest.raises(InputError, match="A server keeps the vocabulary"):
        GRPO(model="m", new_tokens="<a>", rollout=treadle.RolloutOptions(backend="vllm", url="http://127.0.0.1:9"))


@pytest.mark.parametrize(
    ("family", "spare_rows", "lora"),
    [
        ("llama", 0, {"rank": 2}),
        ("qwen2", 5, {"rank": 2}),
        pytest.param("qwen2", 0, {"rank": 2, "also_train": "lm_head"}, marks=pytest.mark.wide),
        pytest.param("qwen2", 1, {"rank": 2, "also_train": "embed_tokens"}, marks=pytest.mark.wide),
        pytest.param("llama", 0, {}, marks=pytest.mark.wide),
    ],
)
def test_new_tokens_train_and_are_saved(tmp_path, family, spare_rows, lora):
    start = tiny.save(tmp_path / "base", family, vocab_size=tiny.VOCABULARY + spare_rows)
    rows = [{"prompt": "Sky?", "completion": "<think>up</think>Blue"}]
    tokens = ["<think>", "</think>", "<|im_end|>"]
    spy = runs.Gradients()
    options = runs.options(SFT, start, tmp_path / "run", rows, steps=2, lora=lora, new_tokens=tokens)
    treadle.train(options, callbacks=[spy])

    first, _ = spy.steps[0]["policy"]
    known = slice(tiny.VOCABULARY)
    torch.testing.assert_close(logits(first)[..., known], logits(stock(start))[..., known], atol=1e-5, rtol=0)
    merged = stock(options.out / "model")
    ids = [tiny.VOCABULARY, tiny.VOCABULARY + 1]
    assert merged.config.vocab_size == tiny.VOCABULARY + max(spare_rows, 2)
    for table in ("model.embed_tokens", "lm_head"):
        assert (merged.get_submodule(table).weight[ids] != first.get_submodule(table).weight[ids]).any(dim=1).all()
    for folder in ["model", "adapter"] if lora else ["model"]:
        tokenizer = AutoTokenizer.from_pretrained(options.out / folder)
        assert tokenizer.encode("<think></think>") == ids
        assert tokenizer.decode([*ids, 258], skip_special_tokens=True) == "<think></think>"
    if lora:
        adapted = AutoPeftModelForCausalLM.from_pretrained(options.out / "adapter")
        torch.testing.assert_close(logits(adapted), logits(merged), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("stored", "quantize"), [(torch.bfloat16, None), (torch.float32, None), (torch.bfloat16, "nf4")]
)
def test_dpo_with_new_dora_starts_at_its_reference_in_bfloat16(tmp_path, stored, quantize):
    tiny.model(**WIDE).to(stored).save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    pairs = [{"prompt": f"Sky {number}?", "chosen": "Blue, mostly", "rejected": "Green"} for number in range(8)]
    options = runs.options(
        DPO, tmp_path / "base", tmp_path / "run", pairs, steps=1, lora={"rank": 2, "variant": "dora"}
    )
    treadle.train(replace(options, precision="bfloat16", quantize=quantize))
    assert tiny.read_jsonl(tmp_path / "run/metrics.jsonl")[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
