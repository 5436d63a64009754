"""The in-process sampler beside `transformers`' generate, on the sampling half of a GRPO step.

    python benchmarks/sampling.py --data gsm8k/train.jsonl

Both sides draw the same number of tokens at temperature 1 with no cut, from one model, in alternating rounds.
"""

import argparse
import json
import statistics
import time
from itertools import islice
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from treadle.inference.requests import Request, Sampling
from treadle.inference.sampling.sampler import Sampler


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="JSON lines with `question` and `answer`, as in GSM8K")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--shots", type=int, default=2, help="solved examples before each question")
    parser.add_argument("--prompts", type=int, default=2)
    parser.add_argument("--samples", type=int, default=8, help="for each prompt")
    parser.add_argument("--new_tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    return parser.parse_args()


def prompts(options: argparse.Namespace, tokenizer) -> list[list[int]]:
    with options.data.open() as lines:
        rows = [json.loads(line) for line in islice(lines, options.shots + options.prompts)]
    shots = []
    for row in rows[: options.shots]:
        shots.append({"role": "user", "content": row["question"]})
        shots.append({"role": "assistant", "content": row["answer"]})
    chats = [[*shots, {"role": "user", "content": row["question"]}] for row in rows[options.shots :]]
    batch = []
    for prompt in tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False):
        batch += [prompt] * options.samples
    return batch


def main() -> None:
    options = arguments()
    tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(options.device)
    model.generation_config = GenerationConfig()  # no stop token, on either side
    batch = prompts(options, tokenizer)
    padded = tokenizer.pad({"input_ids": batch}, return_tensors="pt").to(options.device)
    sampler = Sampler(model, tokenizer)

    def ours(new_tokens: int) -> list[list[int]]:
        requests = [Request(prompt, seed) for seed, prompt in enumerate(batch)]
        return [completion.tokens for completion in sampler.sample(requests, Sampling(new_tokens))]

    def stock(new_tokens: int) -> list[list[int]]:
        config = GenerationConfig(max_new_tokens=new_tokens, do_sample=True, top_k=0)
        with torch.inference_mode():
            return model.generate(**padded, generation_config=config)[:, padded.input_ids.shape[1] :].tolist()

    sides = {"treadle": ours, "generate": stock}
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for side in sides.values():
        side(2)  # warm-up
    for _ in range(options.rounds):
        for name, side in sides.items():
            start = time.perf_counter()
            samples = side(options.new_tokens)
            seconds[name].append(time.perf_counter() - start)
            assert [len(tokens) for tokens in samples] == [options.new_tokens] * len(batch)

    print(
        f"{options.model}, float32, {options.device}, {torch.get_num_threads()} threads: {len(batch)} continuations "
        f"of {options.new_tokens} tokens, after prompts of up to {max(map(len, batch))}"
    )
    median = {name: statistics.median(times) for name, times in seconds.items()}
    for name, times in seconds.items():
        rate = len(batch) * options.new_tokens / median[name]
        print(f"{name:9}{median[name]:7.2f} s ({min(times):.2f} to {max(times):.2f}), {rate:.0f} tokens/s")
    print(f"treadle is {median['generate'] / median['treadle']:.2f} times as fast")


if __name__ == "__main__":
    main()
