"""Decides which trials train next, and how far, by successive halving (arXiv 1502.07943).

Each decision follows from the recorded scores alone. So it does not depend on the order in which trials end, or on how
often the sweep was stopped.
"""

import math

from treadle.checkpoint.sweep_record import SweepRecord, TrialRecord

# No trial is judged before an eighth of its run, since the first steps say little about the last.
_MOST_HALVINGS = 3


def round_shares(trial_count: int, *, halving: bool) -> list[float]:
    """Return the share of its own run that a trial has trained at the end of each round. It doubles up to 1."""
    if not halving:
        return [1.0]
    halvings = min(math.ceil(math.log2(trial_count)), _MOST_HALVINGS)
    return [0.5**remaining for remaining in range(halvings, -1, -1)]


def last_step(record: SweepRecord, trial: TrialRecord, round_number: int) -> int | None:
    """Return the step at which the trial is scored in this round, or None if it trains to its end."""
    if round_number == record.last_round:
        return None
    assert trial.length is not None
    step = max(math.floor(trial.length * record.shares[round_number]), 1)
    if step == trial.length:
        return None
    return step


def next_round(record: SweepRecord) -> tuple[int, list[TrialRecord]]:
    """Return the number of the round that is due, and the trials that still have to train in it.

    There are none once the sweep is over.
    """
    entrants = record.trials
    for number in range(len(record.shares)):
        waiting = [trial for trial in entrants if not trial.failure and not trial.score_in(number)]
        if waiting:
            return number, waiting
        entrants = _better_half(record, entrants, number)

    if any(trial.score_in(record.last_round) for trial in record.trials):
        return record.last_round, []
    # Every trial that went on has failed, so the best of the stopped ones takes their place.
    stopped = [trial for trial in record.ranking() if not trial.failure]
    return record.last_round, stopped[:1]


def _better_half(record: SweepRecord, entrants: list[TrialRecord], round_number: int) -> list[TrialRecord]:
    """Return the entrants that go on. One that failed in this round is among the worse half."""
    sort_keys = {}
    for trial in entrants:
        score = trial.score_in(round_number)
        if score:
            sort_keys[trial.name] = record.sort_key(score)
    scored = [trial for trial in record.trials if trial.name in sort_keys]
    scored.sort(key=lambda trial: sort_keys[trial.name])
    return scored[: math.ceil(len(entrants) / 2)]
