"""The cache is built once, never serves stale tokens, and survives interruption and company."""

import datetime
import hashlib
import json
import os
import struct
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest

from treadle.data.tokenized import cache, cache_files
from treadle.data.tokenized.table import COLUMNS, write_table
from treadle.errors import InputError

import tiny

ROWS = [{"question": f"Q{index}", "answer": "A"} for index in range(5)]


@pytest.fixture
def builds(monkeypatch):
    """A list that gets one item each time that an entry is built."""
    calls = []

    def counted(*args, **keywords):
        calls.append(1)
        return write_table(*args, **keywords)

    monkeypatch.setattr(cache, "write_table", counted)
    return calls


def test_the_same_content_is_tokenized_once_wherever_it_lies(read, tmp_path, builds, caplog):
    rows = [*ROWS, {"question": "Q", "answer": ""}]
    first = read.open("chat", tiny.write_jsonl(tmp_path / "a.jsonl", rows))
    caplog.clear()
    second = read.open("chat", tiny.write_jsonl(tmp_path / "b.jsonl", rows))
    assert len(builds) == 1 and first.identity == second.identity
    assert "b.jsonl, line 6" in caplog.text


def test_another_window_length_needs_no_new_tokens(read, builds):
    assert read("text", [{"text": "abcd"}], max_length=2) == ["a«bc»", "c«d¶»"]
    assert read("text", [{"text": "abcd"}], max_length=4) == ["a«bcd¶»"]
    assert len(builds) == 1


def test_an_edit_of_the_same_size_is_noticed(read, tmp_path, monkeypatch):
    monkeypatch.setattr(cache_files, "_REMEMBER_FROM_BYTES", 0)
    for text in ("ab", "cd"):
        (tmp_path / "book.txt").write_text(text)
        assert read("text", tmp_path / "book.txt") == [f"{text[0]}«{text[1]}¶»"]


def test_an_untouched_file_is_not_hashed_again(read, tmp_path, monkeypatch):
    monkeypatch.setattr(cache_files, "_REMEMBER_FROM_BYTES", 0)
    monkeypatch.setattr(cache_files, "_CLOCK_TICK_SECONDS", -1)
    path = tiny.write_jsonl(tmp_path / "a.jsonl", ROWS)
    first = read("chat", path)
    with monkeypatch.context() as patch:
        patch.delattr(hashlib, "file_digest")
        assert read("chat", path) == first
    assert len(read("chat", tiny.write_jsonl(tmp_path / "a.jsonl", ROWS[:2]))) == 2


@pytest.mark.parametrize(
    ("options", "labels"),
    [
        ({"system": "S"}, {"training data"}),
        ({"template": "x" + tiny.CHATML}, {"training data", "chat template"}),
        ({"max_length": 100}, {"--data.max_length"}),
        ({"shuffle": False}, {"--data.shuffle"}),
        ({"valid_share": 0.2}, {"--data.valid_share"}),
        ({"valid": ROWS[:1], "skip_bad_rows": True}, set()),
    ],
)
def test_the_identity_names_what_changed(read, options, labels):
    before, after = read.open("chat", ROWS).identity, read.open("chat", ROWS, **options).identity
    assert {label for label in before if before[label] != after[label]} == labels


def test_another_tokenizer_gets_its_own_tokens(read):
    before = read.open("chat", ROWS)
    read.tokenizer.add_tokens(["Q0"])
    after = read.open("chat", ROWS)
    assert 259 in after.train[0].examples[0].samples[0].tokens
    assert before.identity["tokenizer"] != after.identity["tokenizer"]


def test_the_digest_that_checkpoints_keep_is_of_the_ids_and_bounds_alone(read):
    by_hand = hashlib.sha256(struct.pack("<3Iq", 97, 98, 256, 3)).hexdigest()[:16]
    assert read.open("text", [{"text": "ab"}]).train[0].table.digest == by_hand


def test_an_interrupted_or_damaged_build_is_redone(read, builds):
    clean = read("chat", ROWS)
    (folder,) = (path.parent for path in read.cache.rglob("about.json"))
    folder.rename(folder.with_suffix(".partial"))  # as a killed process leaves it
    assert read("chat", ROWS) == clean
    (folder / "tokens").write_bytes(b"ab")
    assert read("chat", ROWS) == clean
    assert len(builds) == 3 and not folder.with_suffix(".partial").exists()


def with_wrong_count(data):
    if b"rows" in data:
        return data.replace(b'"rows": 5', b'"rows": 4')
    return data[:-1]


DAMAGES = {
    "one bit": lambda data: data[:-3] + bytes([data[-3] ^ 1]) + data[-2:],
    "zeros": lambda data: bytes(len(data)),
    "wrong count": with_wrong_count,
    "other JSON": lambda data: b"{}",
}


@pytest.mark.parametrize("remembered", [False, True])
@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("name", [*COLUMNS, "about.json"])
def test_damage_to_any_file_of_an_entry_is_found_and_named(read, builds, caplog, monkeypatch, name, damage, remembered):
    if remembered:
        monkeypatch.setattr(cache_files, "_REMEMBER_FROM_BYTES", 0)
    clean = read("prompt", ROWS)
    (about,) = read.cache.rglob("about.json")
    assert {path.name for path in about.parent.iterdir()} == {*COLUMNS, "about.json"}
    file = about.with_name(name)
    content = file.read_bytes()
    file.write_bytes(DAMAGES[damage](content) if any(content) else b"1")
    os.utime(file, (0, 0))  # the clock may not have ticked since the build
    assert read("prompt", ROWS) == clean
    assert len(builds) == 2
    assert f"{file} is damaged" in caplog.text


@pytest.mark.parametrize("remembered", [False, True])
def test_an_entry_that_lacks_a_file_is_built_again(read, builds, monkeypatch, remembered):
    if remembered:
        monkeypatch.setattr(cache_files, "_REMEMBER_FROM_BYTES", 0)
    clean = read("prompt", ROWS)
    (file,) = read.cache.rglob("ids")
    file.unlink()
    assert read("prompt", ROWS) == clean
    assert len(builds) == 2


def test_a_second_start_does_not_read_a_large_entry_through(read, monkeypatch):
    monkeypatch.setattr(cache_files, "_REMEMBER_FROM_BYTES", 0)
    first = read("chat", ROWS)
    monkeypatch.delattr(hashlib, "file_digest")
    assert read("chat", ROWS) == first


def test_past_its_size_the_cache_drops_what_was_used_longest_ago_and_is_not_in_use(read, builds):
    def is_cached(letter, **options):
        before = len(builds)
        read("text", [{"text": letter * 10_000}], **options)
        return len(builds) == before

    not_an_entry = read.cache / "tokens" / "notes"
    not_an_entry.mkdir(parents=True)
    dead = read.cache / "tokens" / f"{'0' * 32}.partial"
    dead.mkdir()
    (dead / "tokens").write_bytes(bytes(20_000))
    in_use = read.open("text", [{"text": "a" * 10_000}])
    assert [is_cached(letter) for letter in "bcb"] == [False, False, True]
    assert not is_cached("d", cache_gb=70e-6)  # space for three entries
    assert [is_cached(letter) for letter in "abdc"] == [True, True, True, False]
    assert not is_cached("e", cache_gb=0) and is_cached("e") and is_cached("a") and not is_cached("b")
    assert not_an_entry.exists() and not dead.exists() and in_use.train[0].table.tokens[0] == ord("a")


def test_a_file_that_changes_during_the_build_leaves_no_entry(read, tmp_path, monkeypatch):
    path = tmp_path / "a.jsonl"

    def write_while_the_file_changes(*args, **keywords):
        tiny.write_jsonl(path, ROWS)
        return write_table(*args, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(cache, "write_table", write_while_the_file_changes)
        with pytest.raises(InputError, match="changed while it was read"):
            read("chat", tiny.write_jsonl(path, ROWS[:2]))
    assert len(read("chat", tiny.write_jsonl(path, ROWS[:2]))) == 2


def test_runs_that_start_together_build_once(read, builds):
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: read("chat", ROWS * 40), range(3)))
    assert len(builds) == 1 and len(results[0]) == 200 and results[0] == results[1] == results[2]


@pytest.mark.parametrize("stream", [False, True])
def test_rl_columns_keep_their_types_and_the_cache_holds_only_json(read, builds, stream):
    columns = [{"n": [1, 2.5, None]}, {"day": datetime.date(2020, 1, 2), "n": (1, b"x"), "share": Fraction(1, 3)}]
    rows = [{"prompt": "Q", **row} for row in columns]
    for _ in range(2):
        examples = read.open("prompt", rows, shuffle=False, stream=stream, chat_prompts=False).feed(2).next()
        assert [example.columns for example in examples] == columns
    assert len(builds) == (not stream)
    assert [json.loads(path.read_text()) for path in read.cache.rglob("extra")] == [["Q", columns[0]]] * (not stream)
