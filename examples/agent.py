"""Run GRPO on an agent that is written with the `openai` client, and knows nothing of treadle.

    python examples/agent.py HuggingFaceTB/SmolLM2-135M-Instruct runs/agent 20

It needs the extra `serve`, and `openai`. On the command line, pass `--rollout.agent examples/agent.py:run`.
"""

import random
import re
import sys

import openai

import treadle

WORDS = "apple river stone cloud horse table green music paper tiger bread chair ocean plant house light".split()  # noqa: SIM905


def run(base_url, api_key, prompt, words):
    """Ask for the last word of a list, and then for the first. Each right answer earns half of the reward."""
    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    answers = {prompt: words[-1], "And what is the first word?": words[0]}
    messages = [{"role": "system", "content": "Answer with one word."}]
    reward = 0.0
    for question, answer in answers.items():
        messages.append({"role": "user", "content": question})
        response = client.chat.completions.create(model="policy", messages=messages)
        reply = response.choices[0].message.content
        messages.append({"role": "assistant", "content": reply})
        named_words = set(re.findall(r"\w+", reply.lower())) & set(WORDS)
        if named_words == {answer}:
            reward += 0.5
    return reward


def problems(count, seed):
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        words = rng.sample(WORDS, k=4)
        rows.append({"prompt": f"Here is a list: {', '.join(words)}. What is the last word?", "words": words})
    return rows


def main(model, out, steps):
    options = treadle.GRPO(
        model=model,
        out=out,
        steps=int(steps),
        batch_size=4,
        data=treadle.DataOptions(train=problems(1000, seed=0), valid=problems(48, seed=1)),
        optim=treadle.OptimOptions(lr=2e-5),
        rollout=treadle.RolloutOptions(agent=run, max_new_tokens=10),
        eval=treadle.EvalOptions(before_training=True),
    )
    result = treadle.train(options)
    print(f"Held-out reward: {result.metrics['eval/reward']:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
