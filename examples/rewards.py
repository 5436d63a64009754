"""Reward functions for two files in examples/data. Pass one as `--reward examples/rewards.py:FUNCTION`.

`last_word` is for lists.jsonl, and `correct` is for prompts.jsonl.
"""

import re


def last_word(completions, words):
    """Return 1 for a reply that names the last word of its list and no other word of it, and 0 for any other."""
    rewards = []
    for reply, listed in zip(completions, words, strict=True):
        named = set(re.findall(r"[a-z]+", reply.lower())) & set(listed)
        rewards.append(1.0 if named == {listed[-1]} else 0.0)
    return rewards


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
