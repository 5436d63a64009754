"""Pretraining text: every token is scored once, and documents do not see each other."""

import random
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from treadle.data.tokenized import chunks


def predictions(examples):
    """Each scored token with the one before it."""
    samples = [sample for example in examples for sample in example.samples]
    assert all(not sample.scored[0] and sample.scored[1:].all() for sample in samples)
    return [pair for s in samples for pair in pairwise(s.tokens.tolist())]


def expected(documents):
    return [pair for ids in documents for pair in pairwise(ids)]


@given(texts=st.lists(st.text("abc", min_size=1, max_size=20), min_size=1, max_size=6), length=st.integers(2, 12))
def test_every_token_but_a_documents_first_is_scored_once_within_its_document(shared_read, texts, length):
    corpus = shared_read.open("text", [{"text": text} for text in texts], max_length=length, shuffle=False)
    windows = corpus.feed(1000).next()
    assert predictions(windows) == expected([*text.encode(), 256] for text in texts)
    assert all(0 < sum(len(sample.tokens) - 1 for sample in window.samples) <= length for window in windows)


def test_a_window_across_documents_has_a_sample_for_each(read):
    first, second = read.open("text", [{"text": "ab"}, {"text": "cdef"}], max_length=4, shuffle=False).feed(9).next()
    assert [read.marked(sample) for sample in first.samples] == ["a«b¶»", "c«d»"]
    assert [read.marked(sample) for sample in second.samples] == ["d«ef¶»"]


def test_the_share_of_plain_text_is_its_tail(read, tmp_path):
    (tmp_path / "book.txt").write_text("a" * 70 + "b" * 20 + "c" * 9)
    corpus = read.open("text", tmp_path / "book.txt", max_length=8, valid_share=0.2, test_share=0.1)
    assert predictions(corpus.feed(99).next()) == [(97, 97)] * 69
    assert predictions(corpus.valid[""]) == [(98, 98)] * 19
    assert predictions(corpus.test[""]) == [(99, 99)] * 8 + [(99, 256)]


def test_the_share_of_documents_holds_out_whole_ones(read):
    corpus = read.open("text", [{"text": letter * 9} for letter in "abcdefghij"], max_length=4, valid_share=0.3)
    train, valid = predictions(corpus.feed(99).next()), predictions(corpus.valid[""])
    assert (len(train), len(valid)) == (63, 27)
    assert not set(train) & set(valid)


@pytest.mark.parametrize("style", ["byte level", "sentencepiece"])
@pytest.mark.parametrize("separators", [[" ", " ", "\n\n", ", ", "  "], ["\n", "。\n\n"]])
def test_a_long_text_tokenized_in_pieces_has_the_ids_of_the_whole(read, tmp_path, monkeypatch, style, separators):
    monkeypatch.setattr(chunks, "CHUNK_CHARACTERS", 300)
    rng = random.Random(0)
    text = "".join(rng.choice(["the", "then", "héllo", "1234", "it's"]) + rng.choice(separators) for _ in range(1500))
    core = Tokenizer(models.BPE())
    if style == "byte level":
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    else:
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    core.train_from_iterator([text], trainers.BpeTrainer(vocab_size=45, show_progress=False))
    read.tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    (tmp_path / "book.txt").write_text(text, encoding="utf-8")
    windows = read.open("text", tmp_path / "book.txt", shuffle=False).feed(99).next()
    assert predictions(windows) == expected([[*read.tokenizer.encode(text), read.tokenizer.eos_token_id]])
