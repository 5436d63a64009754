"""Tiny models, data and sizes for every row. They show that the sides run and do the same work, and time nothing."""

import json
import string
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks.beside_peers import inputs

TESTS = Path(__file__).parents[2] / "tests"  # The tests' own tiny models serve here too.
CONTEXT = {"max_position_embeddings": 4096}
LETTER_LOGIT_DEVIATION = 4
ENCODER_FAMILIES = {"minilm": "bert", "distilbert": "distilbert"}


def shrink(workload):
    batch_size = min(workload.batch_size, 4 if workload.task == "kto" else 2)
    tiny = replace(
        workload,
        batch_size=batch_size,
        timed_steps=1,
        new_tokens=min(workload.new_tokens, 4),
        window=min(workload.window, 16),
    )
    sizes = [min(size, tiny.samples_in_step) for size in workload.micro_batches]
    return replace(tiny, micro_batches=tuple(dict.fromkeys(sizes)))


def write_data(folder):
    """Write small files in the places and the formats of the real data."""
    numbers = range(60)
    problems = [{"question": f"Triple {number}.", "answer": f"It is {3 * number}"} for number in numbers]
    pairs = []
    for problem in problems:
        pair = {
            "conversations": [{"from": "human", "value": problem["question"]}],
            "chosen": {"from": "gpt", "value": problem["answer"]},
            "rejected": {"from": "gpt", "value": "No idea"},
        }
        pairs.append(pair)
    texts = {
        inputs.GSM8K: "\n".join(json.dumps(problem) for problem in problems),
        inputs.PAIRS: json.dumps(pairs),
        inputs.WEB_TEXT: "\n".join(json.dumps({"text": f"Page {number}"}) for number in numbers),
        inputs.PLAYS: "\n".join(f"Scene {number}" for number in numbers),
        inputs.INTENTS: "text,category\n" + "\n".join(f"Card {number}?,kind_{number % 7}" for number in numbers),
    }
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def tiny_model(name, *, data, files):
    """Return the folder of a tiny model that stands for the real one of this name."""
    folder = files / f"tiny-{name}"
    if not folder.exists():
        save_tiny_model(name, folder)
    return str(folder)


def save_tiny_model(name, folder):
    sys.path.append(str(TESTS))
    import tiny_encoders
    import transformers
    import trl.chat_template_utils

    import tiny
    import tiny_vision

    if name in ENCODER_FAMILIES:
        tiny_encoders.save(folder, ENCODER_FAMILIES[name])
        return
    if name == "vision":
        model = transformers.AutoModelForImageTextToText.from_pretrained(tiny_vision.save(folder, "idefics3"))
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    else:
        model = tiny_text_model(name)
        tokenizer = tiny.tokenizer()
    # TRL scores the line break after a reply's end token, and treadle does not. Without it their losses are equal.
    tokenizer.chat_template = tokenizer.chat_template.replace("<|im_end|>\n", "<|im_end|>")
    if name == "taught":  # The tiny model is not taught, so it is offered the tool but never calls it.
        tokenizer.chat_template = trl.chat_template_utils.qwen2_5_chat_template
    tokenizer.save_pretrained(folder)
    write_only_letters(model, tokenizer)
    model.save_pretrained(folder)


def tiny_text_model(name):
    import tiny

    if name == "qwen3.5":
        return tiny.of_family("qwen3_5_text", CONTEXT)
    if name == "experts":
        return tiny.of_family("qwen3_moe", CONTEXT)
    if name == "360m":  # As a teacher it must differ from the student.
        return tiny.model("qwen2", seed=1, **CONTEXT)
    return tiny.model("llama", **CONTEXT, hidden_size=64, intermediate_size=64, tie_word_embeddings=False)


def write_only_letters(model, tokenizer):
    """Make the model sample letters, so that no reply ends early and a reply's text gives its number of tokens."""
    head = model.get_output_embeddings().weight.data
    letters = tokenizer.encode(string.ascii_lowercase, add_special_tokens=False)
    rows = head[letters].normal_(std=LETTER_LOGIT_DEVIATION / head.shape[1] ** 0.5)
    head.zero_()
    head[letters] = rows
