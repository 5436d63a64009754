"""A reward function for examples/data/prompts.jsonl: pass it as `--reward examples/rewards.py:correct`."""


def correct(completions, answer, **columns):
    """Return 1 for a reply that is the right word, 0.5 for one that only ends with it, and 0 for any other."""
    rewards = []
    for completion, word in zip(completions, answer, strict=True):
        reply = completion[-1]["content"].lower().strip(' ."')
        if reply == word:
            rewards.append(1.0)
        elif reply.endswith(word):
            rewards.append(0.5)
        else:
            rewards.append(0.0)
    return rewards
