"""Order, mixing, ramp-up, splits and streams: all repeatable, and all resumed exactly."""

import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from treadle.data.loader import stream
from treadle.data.loader.order import permuted
from treadle.data.tokenized import chunks
from treadle.errors import InputError

import tiny


def rows(count, name="a"):
    return [{"prompt": f"{name}{index}"} for index in range(count)]


def ids(batch):
    return [example.id for example in batch]


def content(batch):
    return [(example.id, [sample.tokens.tolist() for sample in example.samples]) for example in batch]


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(stream, "BLOCK_EXAMPLES", 3)
    monkeypatch.setattr(chunks, "CHUNK_CHARACTERS", 200)


@given(size=st.integers(1, 3000), seed=st.integers(0, 2**62))
def test_an_order_is_a_permutation(size, seed):
    assert sorted(permuted(np.arange(size), size, seed).tolist()) == list(range(size))


def test_every_example_is_as_likely_to_come_first():
    firsts = Counter(int(permuted(np.arange(1), 10, seed)[0]) for seed in range(500))
    assert all(25 < firsts[index] < 75 for index in range(10))  # 50 expected, with a deviation of 7


@pytest.mark.parametrize("streamed", [False, True])
def test_each_epoch_has_every_example_once_in_another_order(read, streamed):
    feed, epochs = read.open("prompt", rows(20), stream=streamed).feed(8), []
    for epoch in range(3):
        batches = [(ids(feed.next()), feed.epochs) for _ in range(3)]
        assert [(len(batch), done) for batch, done in batches] == [(8, epoch), (8, epoch), (4, epoch + 1)]
        epochs.append(tuple(index for batch, _ in batches for index in batch))
        assert sorted(epochs[-1]) == list(range(20))
    other_seed = tuple(ids(read.open("prompt", rows(20), seed=1, stream=streamed).feed(20).next()))
    assert len({*epochs, other_seed}) == 4
    assert feed.steps_in(2) == (None if streamed else 6)


@given(size=st.integers(1, 9), batch_size=st.integers(1, 8), ramp=st.integers(0, 9), epochs=st.integers(1, 4))
def test_the_steps_in_some_epochs_are_known_in_advance(shared_read, size, batch_size, ramp, epochs):
    feed, steps = shared_read.open("prompt", rows(size), ramp_steps=ramp).feed(batch_size), 0
    while feed.epochs < epochs:
        steps += bool(feed.next())
    assert feed.steps_in(epochs) == steps


def test_the_batch_ramps_up(read):
    feed = read.open("prompt", rows(50), ramp_steps=4).feed(8)
    assert [len(feed.next()) for _ in range(6)] == [2, 4, 6, 8, 8, 8]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_mix_keeps_its_weights_in_every_batch_and_its_ids_apart(read, tmp_path, streamed):
    mix = {
        tiny.write_jsonl(tmp_path / "a.jsonl", rows(6)): 0.75,
        tiny.write_jsonl(tmp_path / "b.jsonl", rows(34, "b")): 0.25,
    }
    feed = read.open("prompt", mix, stream=streamed).feed(4)
    batches = [feed.next() for _ in range(10)]
    assert all(sorted(example.prompt[0] for example in batch) == list("aaab") for batch in batches)
    seen = Counter((example.id, example.prompt) for batch in batches for example in batch)
    assert sorted(seen.values()) == [1] * 10 + [5] * 6
    assert len({index for index, _ in seen}) == 16
    assert feed.epochs == (0 if streamed else 1)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("kind", ["prompt", "text"])
def test_a_feed_resumes_exactly_from_any_step(read, tmp_path, small_blocks, kind, streamed):
    texts = [{"text": " ".join(f"w{index}x{n}" for n in range(1 + 40 * (index % 5)))} for index in range(11)]
    texts.insert(4, {"bad": 1})
    files = [tiny.write_jsonl(tmp_path / f"{n}.jsonl", part) for n, part in enumerate((texts[:5], texts[5:]))]
    options = {
        "stream": streamed,
        "ramp_steps": 3,
        "skip_bad_rows": True,
        "max_length": 400 if kind == "text" else None,
    }
    corpus = read.open(kind, [(files, 2), (texts[:2], 1)], **options)
    alone, states, batches = corpus.feed(3), [], []
    while alone.epochs < 2:
        states.append(json.dumps(alone.state_dict()))
        batches.append((content(alone.next()), alone.epochs))
    for step, state in enumerate(states):
        resumed = corpus.feed(3)
        resumed.load_state_dict(json.loads(state))
        assert json.dumps(resumed.state_dict()) == state
        assert [(content(resumed.next()), resumed.epochs) for _ in batches[step : step + 3]] == batches[step : step + 3]


def test_a_resume_survives_another_batch_size_and_any_step_number(read):
    corpus = read.open("prompt", rows(20))
    order, first, second = ids(corpus.feed(20).next()), corpus.feed(3), corpus.feed(5)
    first.next()
    second.load_state_dict(first.state_dict())
    assert ids(second.next()) + ids(second.take(99)) == order[3:]
    second.load_state_dict({"batches": 10**12, "sources": [{"drawn": 20 * 10**12}]})
    assert (len(second.next()), second.epochs) == (5, 10**12)


def test_a_streamed_book_scores_what_a_cached_one_does(read, tmp_path, small_blocks):
    (tmp_path / "book.txt").write_text(" ".join(f"w{n}" for n in range(900)))

    def scored(**options):
        windows = read.open("text", tmp_path / "book.txt", max_length=50, shuffle=False, **options).feed(999).next()
        return [token for window in windows for s in window.samples for token in s.tokens[s.scored].tolist()]

    assert scored(stream=True) == scored() == [*(tmp_path / "book.txt").read_bytes()[1:], 256]


def test_a_stream_reports_a_bad_row_when_it_gets_there(read, small_blocks, caplog):
    data = [*rows(7), {"bad": 1}]
    with pytest.raises(InputError, match="row 8"):
        read.open("prompt", data, stream=True).feed(9).next()
    assert len(read.open("prompt", data, stream=True, skip_bad_rows=True).feed(9).next()) == 7
    assert "1 of 8 rows were skipped" in caplog.text


def test_shares_are_disjoint_and_the_same_for_every_seed(read):
    first, second = (read.open("prompt", rows(50), valid_share=0.2, test_share=0.1, seed=seed) for seed in (0, 1))
    train, valid, test = ids(first.feed(99).next()), ids(first.valid[""]), ids(first.test[""])
    assert (len(valid), len(test), sorted(train + valid + test)) == (10, 5, list(range(50)))
    assert valid == sorted(valid) == ids(second.valid[""])
    with pytest.raises(InputError, match="too small"):
        read.open("prompt", rows(1), valid_share=0.5)
    with pytest.raises(InputError, match="stream"):
        read.open("prompt", rows(9), valid_share=0.5, stream=True)
