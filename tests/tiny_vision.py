"""Tiny random vision-language models with their processors, and pictures for them."""

import json
from pathlib import Path

import numpy as np
import transformers as hf
from PIL import Image

import tiny

FAMILIES = ("idefics3", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "llava")
_QWEN = ("<|vision_start|><|image_pad|><|vision_end|>", ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"])
_MARKUP = {  # what the template writes, and the special tokens, the image's first
    "idefics3": ("<image>", ["<image>", "<fake_token_around_image>", "<end_of_utterance>"]),
    "gemma3": ("<boi>", ["<soft>", "<boi>", "<eoi>"]),
    "llava": ("<image>", ["<image>"]),
}
_PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else 'IMAGE' }}{% endfor %}{% endif %}"
)


def save(folder, kind, **sizes):
    written, special = _MARKUP.get(kind, _QWEN)
    tokenizer = tiny.tokenizer(tiny.CHATML.replace("{{ m['content'] }}", _PARTS.replace("IMAGE", written)))
    tokenizer.add_tokens(special, special_tokens=True)
    ids = {"image_token_id": tiny.VOCABULARY}
    if kind == "gemma3":
        tokenizer._set_model_specific_special_tokens(
            dict(zip(("image_token", "boi_token", "eoi_token"), special, strict=True))
        )
        ids["mm_tokens_per_image"] = 4
    if "qwen" in kind:
        ids |= {"vision_start_token_id": 260, "vision_end_token_id": 261, "video_token_id": 263}
    model = tiny.of_family(kind, sizes, **ids)
    if kind == "gemma3":  # it starts at zero, which would hide every image
        model.model.multi_modal_projector.mm_input_projection_weight.data.normal_(std=0.1)
    if kind == "llava":
        model.config.vision_feature_layer = -1
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    images, settings = _processor(kind)
    images.save_pretrained(folder)
    Path(folder, "processor_config.json").write_text(json.dumps(settings))
    return str(folder)


def _processor(kind):
    square = {"height": 16, "width": 16}
    if kind == "idefics3":
        tiles = hf.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
        return tiles, {"image_seq_len": 4}
    if kind == "gemma3":
        return hf.Gemma3ImageProcessorPil(size=square), {"image_seq_length": 4}
    if kind == "llava":
        settings = {"patch_size": 4, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
        return hf.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=square), settings
    return hf.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1024}), {}


def picture(seed, width=24, height=16):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def rows(folder):
    """Equal text over different images, two images in one chat, one image twice, and a row with none."""
    for seed, size in enumerate([(24, 16), (24, 16), (16, 40)]):
        picture(seed, *size).save(folder / f"{seed}.png")
    asked = [
        ("<image>What?", ["0.png"]),
        ("<image>What?", ["1.png"]),
        ("See <image> and <image>!", ["2.png", "0.png"]),
        ("<image>Why?", ["0.png"]),
        ("Hello", []),
    ]
    return [{"prompt": prompt, "images": images} for prompt, images in asked]
