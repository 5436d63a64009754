"""Teach a vision-language model to compare circles in generated pictures, by SFT or by GRPO. It runs on a CPU.

python examples/pictures.py HuggingFaceTB/SmolVLM-256M-Instruct runs/pictures sft 6
python examples/pictures.py HuggingFaceTB/SmolVLM-256M-Instruct runs/pictures-rl grpo 6
"""

import random
import re
import sys

from PIL import Image, ImageDraw

import treadle

COLOURS = ["red", "green", "blue", "yellow"]
QUESTION = "Which colour has the smaller circle?"
ONE_TILE = {"do_image_splitting": False}  # By default a picture becomes 17 tiles, which is slow on a CPU.
RADII = (20, 56)


def problems(count, seed):
    """Return rows whose pictures each have a small and a large circle, side by side."""
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        picture = Image.new("RGB", (256, 256), "white")
        colours = rng.sample(COLOURS, k=2)
        x_positions = rng.sample([64, 192], k=2)
        for colour, x, usual_radius in zip(colours, x_positions, RADII, strict=True):
            y = rng.randint(64, 192)
            radius = usual_radius + rng.randint(-5, 5)
            ImageDraw.Draw(picture).circle((x, y), radius, fill=colour)
        rows.append({"prompt": QUESTION, "image": picture, "answer": colours[0]})
    return rows


def reward(completions, answer):
    """Return 1 for each reply that names the right colour and no other, and 0 for the rest."""
    rewards = []
    for completion, right_colour in zip(completions, answer, strict=True):
        words = re.findall(r"\w+", completion[-1]["content"].lower())
        named_colours = set(words) & set(COLOURS)
        rewards.append(1.0 if named_colours == {right_colour} else 0.0)
    return rewards


def grpo_options(model, data, **settings):
    rollout = treadle.RolloutOptions(max_new_tokens=6)
    return treadle.GRPO(model=model, data=data, reward=reward, rollout=rollout, **settings)


def accuracy(model):
    held_out = treadle.DataOptions(valid=problems(24, seed=1), image_kwargs=ONE_TILE)
    metrics = treadle.evaluate(grpo_options(model, held_out))
    return metrics["eval/reward"]


def main(model, out, task, steps):
    batch_size = 4
    rows = problems(batch_size * int(steps), seed=0)
    optim = treadle.OptimOptions(lr=3e-5, freeze=["vision_model"])
    if task == "sft":
        for row in rows:
            row["completion"] = f"{row['answer'].capitalize()}."
        data = treadle.DataOptions(train=rows, response_field="completion", image_kwargs=ONE_TILE)
        options = treadle.SFT(model=model, data=data, out=out, batch_size=batch_size, optim=optim)
    else:
        data = treadle.DataOptions(train=rows, image_kwargs=ONE_TILE)
        options = grpo_options(model, data, out=out, batch_size=batch_size, optim=optim)
    treadle.train(options)
    print(f"Held-out accuracy: {accuracy(model):.2f} before, {accuracy(out):.2f} after")


if __name__ == "__main__":
    main(*sys.argv[1:])
