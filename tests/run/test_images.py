"""Vision-language models, from rows with images to exports, on tiny models of each family."""

import asyncio
import base64
import io
import json
import shutil
import threading
from dataclasses import replace
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import treadle
from treadle import DPO, GRPO, KTO, SFT, Distill, InputError
from treadle.commands.loaded_model import LoadedModel
from treadle.commands.serve.models import load_models
from treadle.commands.serve.service import ModelService
from treadle.data.formats.chat import prompt_tokens
from treadle.data.images.decoding import decode
from treadle.data.images.reader import images_of
from treadle.data.images.rows import with_marks
from treadle.inference.api.chat import ApiError, ChatRequest
from treadle.inference.api.messages import with_messages
from treadle.inference.api.service import Client
from treadle.inference.requests import Request, Sampling
from treadle.inference.sampling.runners import plain
from treadle.model.backbone import tower_weights
from treadle.model.images.feature_cache import FeatureCache
from treadle.model.images.vision import Vision
from treadle.model.preparing import image_probe as probe
from treadle.run import fast_paths
from treadle.run.inputs import open_inputs

import ranks
import reference
import runs
import tiny
import tiny_vision

PLAIN = {"name": "sgd", "lr": 0.01, "clip_norm": 100, "schedule": "constant"}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("vision")
    return {kind: tiny_vision.save(root / kind, kind) for kind in tiny_vision.FAMILIES}


def data(folder, task=SFT):
    """A file beside its images."""
    more = {SFT: {"completion": "A cat."}, DPO: {"chosen": "A cat.", "rejected": "A dog."}, GRPO: {}}
    rows = [row | more.get(task, more[SFT]) for row in tiny_vision.rows(folder)]
    rows = [row | {"label": number % 2 == 0} for number, row in enumerate(rows)] if task is KTO else rows
    return tiny.write_jsonl(folder / f"{task.task}.jsonl", rows)


def chat(row, folder):
    """The row's prompt with its pictures as content parts."""
    pictures = [{"type": "image", "image": Image.open(folder / name)} for name in row["images"]]
    parts = []
    for text in row["prompt"].split("<image>"):
        parts += [{"type": "text", "text": text}] * bool(text) + pictures[:1]
        pictures = pictures[1:]
    return [{"role": "user", "content": parts}]


def stock_logprobs(model, processor, messages, reply):
    """Of a reply's ids, by nothing but the stock processor and model."""
    pictures = [part["image"] for part in messages[0]["content"] if "image" in part]
    text = processor.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    inputs = dict(processor(text=[text], images=[pictures] if pictures else None, return_tensors="pt"))
    del inputs["attention_mask"]
    for name in [name for name in inputs if name.endswith("_ids")]:
        inputs[name] = torch.cat([inputs[name], torch.tensor([reply]) * (name == "input_ids")], 1)
    logits = model(**inputs, use_cache=False).logits[0, -len(reply) - 1 : -1]
    return logits.log_softmax(-1)[range(len(reply)), reply]


@pytest.mark.parametrize(("kind", "packs"), [*((kind, True) for kind in tiny_vision.FAMILIES), ("qwen3_vl", False)])
def test_gradients_and_the_samplers_logprobs_are_the_stock_models(models, kind, packs, tmp_path, monkeypatch):
    if not packs:  # as for a family whose positions we get wrong
        monkeypatch.setattr(probe, "_VERDICTS", {})
        monkeypatch.setattr(Vision, "has_axes", False)
    loaded = LoadedModel(models[kind], "cpu", "float32")
    file = data(tmp_path)
    stock = transformers.AutoModelForImageTextToText.from_pretrained(models[kind], attn_implementation="eager")
    chats = [chat(row, tmp_path) for row in tiny_vision.rows(tmp_path)]
    processor = loaded.images.processor
    reply = loaded.tokenizer.encode("A cat.<|im_end|>")
    loss = -torch.cat([stock_logprobs(stock, processor, messages, reply) for messages in chats]).mean()
    expected = reference.gradient(stock, loss)
    towers = tower_weights(stock)
    in_tower = torch.cat([torch.full([weight.numel()], weight in towers) for weight in stock.parameters()])

    encoded = []
    features = Vision._features
    monkeypatch.setattr(Vision, "_features", lambda self, key: encoded.append(key) or features(self, key))
    for budget in (23, 1000):
        encoded.clear()
        options = runs.options(SFT, models[kind], tmp_path / f"{budget}", file, batch_size=5, micro_batch_tokens=budget)
        seen = runs.Gradients()
        treadle.train(replace(options, steps=1), callbacks=[seen])
        ours = seen.steps[0]["policy"][1]
        assert max(reference.relative_error(ours[part], expected[part]) for part in (in_tower, ~in_tower)) < 1e-4
        assert reference.relative_error(ours, expected) < 1e-4  # This compares each tensor on its own.
    assert len(encoded) == 3 * packs
    assert ("one sample at a time" in (options.out / "summary.json").read_text()) != packs

    monkeypatch.setattr(plain, "CPU_PREFILL_TOKENS", 9)
    prompts = [prompt_tokens(loaded.tokenizer, messages) for messages in chats * 2]
    replies = loaded.sampler.sample(
        [Request(prompt, seed) for seed, prompt in enumerate(prompts)], Sampling(4, top_k=50)
    )
    checked = [
        (messages, sampled) for messages, sampled in zip(chats * 2, replies, strict=True) if max(sampled.tokens) < 259
    ]
    assert len(checked) > 5
    for messages, sampled in checked:
        expected = stock_logprobs(stock, processor, messages, sampled.tokens)
        assert (expected - torch.tensor(sampled.logprobs)).abs().max() < 1e-4


def brightness(images, prompts, completion_ids):
    for pictures, prompt in zip(images, prompts, strict=True):
        assert str(prompt).count("'type': 'image'") == len(pictures)
    return [sum(map(np.mean, own)) / 255 + ids[0] / 99 for own, ids in zip(images, completion_ids, strict=True)]


def sharpened_copy(folder, to):
    """Return a copy of the model whose logits are doubled, to serve as a teacher that differs from its student."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    model.lm_head.weight.data *= 2
    model.save_pretrained(shutil.copytree(folder, to))
    return str(to)


@pytest.mark.parametrize(
    ("task", "kind", "settings"),
    [
        # With a batch of one, a rank, and then a whole step, has no image.
        pytest.param(SFT, "llava", {"batch_size": 1, "steps": 5}, id="sft"),
        pytest.param(DPO, "gemma3", {}, id="dpo"),
        pytest.param(KTO, "qwen2_5_vl", {"optim": PLAIN | {"freeze": ["visual"]}}, id="kto"),
        pytest.param(GRPO, "qwen3_5", {"reward": brightness}, id="grpo"),
        pytest.param(Distill, "qwen3_vl", {"lora": {"rank": 2}}, id="distill"),
        pytest.param(SFT, "idefics3", {"lora": {"rank": 2, "targets": ["q_proj"]}}, id="sft with lora"),
    ],
)
def test_a_task_agrees_on_two_ranks_resumes_exactly_and_exports_a_model_that_sees(
    models, tmp_path, task, kind, settings
):
    settings = {"steps": 2, "optim": PLAIN} | settings
    if task is Distill:
        settings["distill"] = {"teacher": sharpened_copy(models[kind], tmp_path / "teacher")}
    options = runs.options(task, models[kind], tmp_path / "alone", data(tmp_path, task), **settings)
    ranks.train_alone(options)

    sharded = ranks.with_layout(options, tmp_path / "sharded", dp=2)
    # Only the first step takes its gradient at equal weights. A second one magnifies the first one's rounding.
    one_step = replace(options, out=tmp_path / "one step", steps=1)
    one_step_sharded = ranks.with_layout(one_step, tmp_path / "one step sharded", dp=2)
    ranks.train_alone(one_step)
    if task is GRPO:  # The tiny hybrid does so a hundredfold, so the ranks take its second step at equal weights too.
        treadle.train(replace(options, out=sharded.out, stop_after=1))
    ranks.train_all(2, [sharded, one_step_sharded])
    error = ranks.flat(sharded.out)["policy"] - ranks.flat(options.out)["policy"]
    assert error.norm() <= 1e-4 * PLAIN["lr"] * sum(runs.column(options.out, "grad_norm"))
    ranks.assert_each_tensor_moved_alike(one_step_sharded.out, one_step.out)
    ranks.assert_each_tensor_moved_alike(sharded.out, options.out)

    killed = replace(options, out=tmp_path / "killed", save=treadle.SaveOptions(every_steps=1, background=False))
    runs.kill_at(killed, 2)
    treadle.train(killed)
    runs.assert_same_run(killed.out, options.out)

    exported = transformers.AutoModelForImageTextToText.from_pretrained(options.out / "model")
    original = transformers.AutoModelForImageTextToText.from_pretrained(options.model)
    changed = {w for name, w in original.named_parameters() if not w.equal(exported.get_parameter(name))}
    assert changed
    assert bool(changed & tower_weights(original)) == (task not in (KTO, Distill))

    asked = chat(tiny_vision.rows(tmp_path)[2], tmp_path)
    folders = [options.out / "model", options.out]
    if options.lora.rank:
        folders.append(options.out / "adapter")
    (ours,) = {treadle.Generator(folder)(asked, temperature=0, max_new_tokens=3) for folder in folders}
    processor = None
    if "qwen" in kind:  # Qwen's processors load for a pipeline only with torchvision, which their video part needs.
        processor = LoadedModel(options.out / "model", "cpu", "float32").images.processor
    pipeline = transformers.pipeline("image-text-to-text", str(options.out / "model"), processor=processor)
    (theirs,) = pipeline(text=asked, max_new_tokens=3, do_sample=False, return_full_text=False)
    assert theirs["generated_text"] == ours

    if task is GRPO:  # The report shows the pictures of the rollouts.
        page = Path(treadle.write_report([options.out], tmp_path / "report.html")).read_text()
        assert '<img src="data:image/jpeg;base64,' in page and "img-src data:" in page


def test_a_frozen_tower_runs_once_for_each_image_and_the_run_has_the_same_bits(models, tmp_path, monkeypatch):
    options = runs.options(DPO, models["idefics3"], tmp_path / "kept", data(tmp_path, DPO), lora={"rank": 2}, steps=2)
    seen = []
    run_tower = Vision._run_tower

    def recording(vision, key):
        if vision.cache is not None:  # The check at start-up has no cache.
            seen.append(key)
        return run_tower(vision, key)

    monkeypatch.setattr(Vision, "_run_tower", recording)
    treadle.train(options)
    images = set(seen)
    assert len(seen) == len(images) > 1

    seen.clear()
    monkeypatch.setattr(fast_paths, "FeatureCache", lambda: FeatureCache(most_bytes=0))
    treadle.train(replace(options, out=tmp_path / "never kept"))
    assert len(seen) >= 2 * len(images)
    runs.assert_same_run(tmp_path / "never kept", options.out)


def test_verify_plan_and_inspect_take_images(models, tmp_path, capsys):
    options = runs.options(GRPO, models["qwen3_vl"], tmp_path / "run", data(tmp_path, GRPO), reward=brightness)
    assert {check.result for check in treadle.verify(options) if check.check != "layout"} == {"pass"}
    assert treadle.plan(options).fits
    treadle.inspect(options, samples=5)
    shown = capsys.readouterr().out
    assert "[6 image tokens]" in shown and "2.png, 16 by 40 pixels" in shown


def tokens_of(model, rows, **settings):
    corpus = open_inputs(runs.options(SFT, model, None, rows, data=settings)).corpus
    for key in images_of(corpus.config.encoder.tokenizer).store.known if corpus.has_images else ():
        corpus.config.images.store.picture(key)
    return [example.samples[0].tokens.tolist() for example in corpus.train[0].examples]


def conversation(*parts):
    return {"messages": [{"role": "user", "content": [*parts, "What?"]}, {"role": "assistant", "content": "A cat."}]}


def test_every_form_of_an_image_gives_the_same_tokens_also_from_the_cache(models, tmp_path):
    file = tmp_path / "a b.png"
    tiny_vision.picture(0).save(file, compress_level=1)
    encoded = base64.b64encode(file.read_bytes()).decode()
    text_row = {"prompt": "What?", "completion": "A cat."}
    rows = [
        conversation({"type": "image", "image": file.name}),
        conversation({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}}),
        conversation({"type": "image", "source": {"type": "base64", "data": encoded}}),
        conversation({"type": "image"}) | {"images": [str(file)]},
        conversation("<image>") | {"image": file.name},
        text_row | {"images": json.dumps([file.name])},
    ]
    in_memory = [text_row | {"image": image} for image in (file.read_bytes(), tiny_vision.picture(0), file)]
    stored = datasets.Dataset.from_list([text_row | {"image": str(file)}]).cast_column("image", datasets.Image())
    stored.to_parquet(tmp_path / "rows.parquet")
    sources = [tiny.write_jsonl(tmp_path / "rows.jsonl", rows), in_memory, stored, str(tmp_path / "rows.parquet")]
    found = []
    for source in sources * 2:  # The second reading comes from the cache.
        found += tokens_of(models["idefics3"], source)
    found += tokens_of(models["idefics3"], sources[0], stream=True)
    assert len(found) == 28 and all(tokens == found[0] for tokens in found) and min(found[0]) < 0
    assert len(tokens_of(models["idefics3"], in_memory, image_kwargs={"do_image_splitting": False})[0]) < len(found[0])


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        ("gone.png", "gone.png cannot be read"),
        ("cut.png", "cut.png is broken"),
        ("sft.jsonl", "in none of the formats"),
        ("http://127.0.0.1:9/cat.png", "--data.fetch_images"),
        ("2.png", "more than 600 pixels"),
        (3, "not a path"),
    ],
)
def test_a_bad_image_is_named_with_its_line_and_the_cause(models, tmp_path, image, cause):
    data(tmp_path)
    (tmp_path / "cut.png").write_bytes((tmp_path / "0.png").read_bytes()[:200])
    bad = tiny.write_jsonl(tmp_path / "bad.jsonl", [conversation(), conversation({"type": "image", "image": image})])
    with pytest.raises(InputError, match=f"bad.jsonl, line 2: .*{cause}"):
        tokens_of(models["llava"], bad, max_image_pixels=600)


def test_rows_and_settings_that_do_not_suit_images_are_refused(models, llama, tmp_path, caplog):
    file = data(tmp_path)
    model = models["llava"]
    with pytest.raises(InputError, match="places for 2 images, and the row has 1"):
        tokens_of(model, [conversation("<image><image>") | {"images": [tmp_path / "0.png"]}])
    with pytest.raises(InputError, match="hold video, which"):
        tokens_of(model, [conversation({"type": "video", "video": "a.mp4"})])
    with pytest.raises(InputError, match="has no 'colour'"):
        tokens_of(model, file, image_kwargs={"colour": 1})
    assert len(tokens_of(llama, file, skip_bad_rows=True)) == 1 and "need a vision-language model" in caplog.text
    with pytest.raises(InputError, match="PPO read text alone"):
        treadle.train(runs.options(treadle.PPO, model, tmp_path / "ppo", data(tmp_path, GRPO)))


def test_a_resume_notices_a_changed_image(models, tmp_path):
    options = runs.options(SFT, models["llava"], tmp_path / "run", data(tmp_path), steps=1)
    treadle.train(options)
    tiny_vision.picture(7).save(tmp_path / "1.png")
    with pytest.raises(InputError, match="training data"):
        treadle.train(replace(options, steps=2))


def test_a_tools_result_that_only_looks_like_an_image_part_stays_text():
    messages = [{"role": "tool", "content": {"image": "plot.png"}}]
    assert with_marks(messages, None) == messages


def test_pictures_come_out_as_a_person_sees_them():
    def seen(image, kind, **settings):
        file = io.BytesIO()
        image.save(file, kind, **settings)
        return decode(file.getvalue(), "it", 100)

    turned = Image.Exif()
    turned[0x0112] = 6
    assert seen(Image.new("RGB", (8, 4)), "JPEG", exif=turned).size == (4, 8)
    for image, kind, colour in [
        (Image.new("RGBA", (2, 2), (0, 0, 0, 0)), "PNG", (255, 255, 255)),
        (Image.new("L", (2, 2), 90), "PNG", (90, 90, 90)),
        (Image.new("I;16", (2, 2), 90 * 257), "PNG", (90, 90, 90)),
        (Image.new("CMYK", (2, 2), (255, 0, 0, 0)), "JPEG", (0, 255, 255)),
    ]:
        assert seen(image, kind).getpixel((0, 0)) == pytest.approx(colour, abs=2)


def test_serve_takes_images_in_the_request_and_no_others(models, tmp_path):
    file = tmp_path / "0.png"
    tiny_vision.picture(0).save(file)
    url = f"data:image/png;base64,{base64.b64encode(file.read_bytes()).decode()}"
    model = models["qwen2_5_vl"]
    asked = conversation({"type": "image_url", "image_url": {"url": url}})["messages"][:1]
    service = ModelService(load_models(model, device="cpu"), max_new_tokens=5)
    threading.Thread(target=service.run, daemon=True).start()
    for _ in range(2):
        request = with_messages(ChatRequest([], sampling={"temperature": 0}), asked)
        (choice,) = asyncio.run(service.answer(request, Client()))
        assert choice.message["content"] == treadle.Generator(model)(asked, temperature=0, max_new_tokens=5)
        assert not service._models.images.known and not service._models.images._files
    with pytest.raises(ApiError, match="in the request itself"):
        with_messages(ChatRequest([]), conversation({"type": "image", "image": str(file)})["messages"])
