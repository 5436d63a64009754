"""Converts between a `Rollout` and its row, the JSON object that rollout files, checkpoints and the journal hold.

docs/reference/reinforcement.md describes a row. It has the sampled tokens of all calls as one list. To give each
call's prompt, it has either the `observations` between calls that continue each other, or else its `calls`.
"""

import base64
from collections.abc import Sequence

from treadle.report.jsonl import JsonObject
from treadle.report.secrets import redact
from treadle.rollout.rollout import Call, Group, Rollout
from treadle.rollout.stored_calls import store_calls, whole_prompts, whole_routings


def to_row(rollout: Rollout) -> JsonObject:
    """Return the rollout as plain data. The row shares its lists, which is safe because a rollout never changes."""
    calls: list[JsonObject] = []
    routing = rollout.routing
    if not rollout.alternates:
        calls, routing = store_calls(rollout.calls)
    row = {
        "episode": rollout.episode,
        "group": rollout.group,
        "prompt_id": rollout.prompt_id,
        "prompt": rollout.prompt,
        "text": rollout.text,
        "reward": rollout.reward,
        "truncated": rollout.truncated,
        "version": rollout.version,
        "prompt_tokens": rollout.prompt_tokens,
        "tokens": rollout.tokens,
        "logprobs": rollout.logprobs,
        "extras": rollout.extras,
        "versions": rollout.versions,
        "observations": rollout.observations,
        "temperature": rollout.temperature,
        "advantage": rollout.advantage,
        "answer": rollout.answer,
        "turns": rollout.turns,
        "calls": calls,
        "images": rollout.images,
        "routing": routing,
    }
    if rollout.error:
        row["error"] = rollout.error
    if calls and not rollout.by_agent:
        row["by_agent"] = False
    return row | _grammar_fields(rollout.calls)


def from_row(row: JsonObject) -> Rollout:
    """Return the rollout that a row describes. Users may write rows too, and leave out what a plain reply lacks."""
    return Rollout(
        episode=row["episode"],
        group=row["group"],
        prompt_id=row["prompt_id"],
        temperature=row.get("temperature", 1.0),
        by_agent=row.get("by_agent", bool(row.get("calls"))),
        prompt_tokens=row["prompt_tokens"],
        calls=_calls_of(row),
        turns=row.get("turns", []),
        truncated=row["truncated"],
        version=row["version"],
        error=row.get("error", ""),
        reward=row["reward"],
        extras=row.get("extras", {}),
        answer=row.get("answer"),
        prompt=row["prompt"],
        text=row["text"],
        images=row.get("images", []),
        advantage=row.get("advantage"),
    )


def groups_to_rows(groups: Sequence[Group]) -> list[list[JsonObject]]:
    """Return a list of rows for each group."""
    return [list(map(to_row, group)) for group in groups]


def groups_from_rows(rows_by_group: Sequence[Sequence[JsonObject]]) -> list[Group]:
    """Return the groups that `groups_to_rows` was given."""
    return [list(map(from_row, rows)) for rows in rows_by_group]


def _grammar_fields(calls: Sequence[Call]) -> JsonObject:
    """Return the fields that hold each of the calls' grammars once, or none if no call has a grammar."""
    grammars = list(dict.fromkeys(call.grammar for call in calls if call.grammar))
    if not grammars:
        return {}
    number_of = {grammar: number for number, grammar in enumerate(grammars)}
    return {
        "grammars": [_store_grammar(grammar) for grammar in grammars],
        "call_grammars": [number_of.get(call.grammar) for call in calls],
    }


def _store_grammar(grammar: str) -> str | dict[str, str]:
    """Return a grammar as text, unless a rollout file would mask a part of it as a secret, and so change its masks."""
    if redact(grammar) == grammar:
        return grammar
    return {"base64": base64.b64encode(grammar.encode()).decode()}


def _read_grammar(stored: str | dict[str, str]) -> str:
    if isinstance(stored, str):
        return stored
    if not isinstance(stored, dict):
        raise ValueError("its grammars must be strings")
    return base64.b64decode(stored["base64"]).decode()


def _grammars_of(row: JsonObject, call_count: int) -> list[str]:
    """Return the grammar of each of a row's calls."""
    if not row.get("grammars"):
        return [""] * call_count
    grammar_of: dict[int | None, str] = {None: ""}
    grammar_of.update(enumerate(map(_read_grammar, row["grammars"])))
    numbers = row["call_grammars"]
    if len(numbers) != call_count or not set(numbers) <= grammar_of.keys():
        raise ValueError("its call_grammars must give each call the index of one of its grammars, or null")
    return [grammar_of[number] for number in numbers]


def _calls_of(row: JsonObject) -> list[Call]:
    """Return a row's calls, by giving each prompt its share of the row's sampled tokens."""
    prompts_and_counts = _prompts_and_sampled_counts(row)
    versions = row.get("versions") or [row["version"]] * len(row["tokens"])
    routings = row.get("routing") or [""] * len(prompts_and_counts)
    if row.get("calls"):
        routings = whole_routings(row["calls"], routings)
    grammars = _grammars_of(row, len(prompts_and_counts))
    calls = []
    start = 0
    for (prompt_tokens, count), routing, grammar in zip(prompts_and_counts, routings, grammars, strict=True):
        stop = start + count
        call = Call(
            prompt_tokens=prompt_tokens,
            tokens=row["tokens"][start:stop],
            logprobs=row["logprobs"][start:stop],
            versions=versions[start:stop],
            routing=routing,
            grammar=grammar,
        )
        calls.append(call)
        start = stop
    return calls


def _prompts_and_sampled_counts(row: JsonObject) -> list[tuple[list[int], int]]:
    """Return the prompt of each of a row's calls, with the number of tokens that the call sampled."""
    if row.get("calls"):
        counts = [len(call["tokens"]) for call in row["calls"]]
        return list(zip(whole_prompts(row["calls"]), counts, strict=True))
    if not row["tokens"]:
        return []
    prompts_and_counts = []
    prompt_tokens = row["prompt_tokens"]
    start = 0
    for stop, observation in row.get("observations", []):
        prompts_and_counts.append((prompt_tokens, stop - start))
        prompt_tokens = prompt_tokens + row["tokens"][start:stop] + observation
        start = stop
    prompts_and_counts.append((prompt_tokens, len(row["tokens"]) - start))
    return prompts_and_counts
