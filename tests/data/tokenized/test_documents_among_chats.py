"""Documents among chats: each is cut into windows of its own, and ends with the end-of-text token."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from treadle.data.corpus import open_corpus
from treadle.data.loader import stream
from treadle.data.options import DataOptions
from treadle.data.tokenized import chunks
from treadle.errors import InputError
from treadle.model.loading.tokenizer import byte_tokenizer

import tiny

END_OF_TEXT = 256
CHAT = {"prompt": "Q", "completion": "A"}
SHOWN_CHAT = "[user\nQ]\n[assistant\n«A]»\n"


def predictions(examples):
    """Each scored token of the documents, with the one before it."""
    samples = [sample for example in examples if example.is_document for sample in example.samples]
    assert all(not sample.scored[0] and sample.scored[1:].all() for sample in samples)
    return [pair for sample in samples for pair in pairwise(sample.tokens.tolist())]


def expected(texts):
    return [pair for text in texts for pair in pairwise([*text.encode(), END_OF_TEXT])]


def test_one_file_holds_both_and_a_long_document_becomes_windows(read):
    rows = [{"text": "abcdefg"}, CHAT, {"text": "hi"}]
    assert read("chat", rows, window=4) == ["a«bcd»", "d«efg»", "g«¶»", SHOWN_CHAT, "h«i¶»"]


@given(texts=st.lists(st.text("abc", min_size=1, max_size=20), min_size=1, max_size=5), window=st.integers(2, 12))
def test_every_token_but_a_documents_first_is_scored_once(shared_read, texts, window):
    rows = [row for text in texts for row in ({"text": text}, CHAT)]
    examples = shared_read.open("chat", rows, window=window, shuffle=False).feed(1000).next()
    assert predictions(examples) == expected(texts)
    assert all(len(example.samples[0].tokens) <= window for example in examples if example.is_document)
    assert [example.id for example in examples if not example.is_document] == list(range(1, len(rows), 2))


@pytest.mark.parametrize("streamed", [False, True])
def test_a_text_file_loses_nothing_between_its_chunks_or_a_streams_blocks(read, tmp_path, monkeypatch, streamed):
    monkeypatch.setattr(chunks, "CHUNK_CHARACTERS", 300)
    monkeypatch.setattr(stream, "BLOCK_EXAMPLES", 3)
    text = " ".join(str(number) for number in range(900))
    (tmp_path / "book.txt").write_text(text)
    files = [tiny.write_jsonl(tmp_path / "chats.jsonl", [CHAT]), tmp_path / "book.txt"]
    corpus = read.open("chat", files, max_length=50, stream=streamed, shuffle=False)
    examples = corpus.feed(1000).next()
    assert predictions(examples) == expected([text])
    assert max(len(example.samples[0].tokens) for example in examples) == 50

    first, resumed = corpus.feed(40), corpus.feed(1000)
    before = first.next()
    resumed.load_state_dict(first.state_dict())
    assert predictions(before + resumed.next()) == expected([text])


def test_only_chats_are_too_long(read):
    rows = [{"text": "a" * 30}, {"prompt": "Q" * 30, "completion": "A"}]
    assert read("chat", rows, max_length=25, overlong="drop") == [f"a«{'a' * 24}»", f"a«{'a' * 5}¶»"]


def test_a_text_that_has_been_through_the_template_stays_a_chat(read):
    rows = [{"text": "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n"}]
    assert read("chat", rows, window=4) == ["[«user\nQ]\n[assistant\nA]»"]


def test_every_window_has_its_rows_weight_and_columns(read):
    options = DataOptions(train=[{"text": "abcd", "weight": 0.5, "score": 3}], window=3, cache=str(read.cache))
    examples = open_corpus("chat", options, read.tokenizer, context=64, seed=0, columns=["score"]).train[0].examples
    assert [example.samples[0].scored_weights().tolist() for example in examples] == [[0.5, 0.5]] * 2
    assert [example.columns for example in examples] == [{"score": 3}] * 2


def test_flags_that_name_a_chats_columns_pass_over_a_document(read):
    rows = [{"ask": "Q", "say": "A"}, {"text": "ab"}]
    assert read("chat", rows, prompt_field="ask", response_field="say") == [SHOWN_CHAT, "a«b¶»"]
    with pytest.raises(InputError, match="none is called 'say'"):
        read("chat", [{"ask": "Q", "text": "A"}], prompt_field="ask", response_field="say")


def test_a_share_holds_out_whole_documents_and_also_chats(read):
    rows = [{"text": letter * 9} for letter in "abcdefghij"] + [CHAT] * 20
    corpus = read.open("chat", rows, window=4, valid_share=0.2)
    train, valid = predictions(corpus.feed(99).next()), predictions(corpus.valid[""])
    assert (len(train), len(valid)) == (72, 18)
    assert not set(train) & set(valid)
    assert [example.is_document for example in corpus.valid[""]] == [True, False] * 4 + [True] * 2


def test_the_share_of_a_text_file_is_its_last_windows_and_a_lone_chat_still_trains(read, tmp_path):
    (tmp_path / "book.txt").write_text("a" * 24 + "b" * 6)
    files = [tmp_path / "book.txt", tiny.write_jsonl(tmp_path / "chats.jsonl", [CHAT])]
    corpus = read.open("chat", files, window=4, valid_share=0.2, shuffle=False)
    assert [read.marked(example.samples[0]) for example in corpus.valid[""]] == ["b«bbb»", "b«bb¶»"]
    assert read.marked(corpus.train[0].examples[-1].samples[0]) == SHOWN_CHAT


def chat_tokenizer(tokens, *, eos, end_of_turn):
    tokenizer = byte_tokenizer()
    if "<|endoftext|>" not in tokens:
        settings = tokenizer.backend_tokenizer.to_str().replace("<|endoftext|>", "<unused>")
        tokenizer = type(tokenizer)(tokenizer_object=type(tokenizer.backend_tokenizer).from_str(settings))
    tokenizer.add_tokens(tokens, special_tokens=True)
    tokenizer.eos_token = eos
    if end_of_turn:
        tokenizer.chat_template = tiny.CHATML.replace("<|im_start|>", "").replace("<|im_end|>", end_of_turn)
    return tokenizer


FAMILIES = {  # the special tokens, the EOS, the end of a turn, and the token that pretraining ended documents with
    "SmolLM2, Qwen, Phi-4": (["<|endoftext|>", "<|im_end|>"], "<|im_end|>", "<|im_end|>", "<|endoftext|>"),
    "Llama 3": (["<|end_of_text|>", "<|eot_id|>"], "<|eot_id|>", "<|eot_id|>", "<|end_of_text|>"),
    "Gemma": (["<eos>", "</s>", "<end_of_turn>"], "<eos>", "<end_of_turn>", "<eos>"),
    "a tuned Gemma": (["</s>", "<eos>", "<end_of_turn>"], "<end_of_turn>", "<end_of_turn>", "<eos>"),
    "Mistral": (["</s>"], "</s>", "</s>", "</s>"),
    "Phi-3": (["</s>", "<|endoftext|>", "<|end|>"], "<|endoftext|>", "<|end|>", "<|endoftext|>"),
    "an unknown base model": (["</s>", "<eod>"], "<eod>", None, "<eod>"),
    "an unknown chat model": (["<stop>"], "<stop>", "<stop>", "<stop>"),
}


@pytest.mark.parametrize("kind", ["text", "chat"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_document_ends_with_its_familys_end_of_text_token(read, kind, family):
    tokens, eos, end_of_turn, end_of_text = FAMILIES[family]
    read.tokenizer = chat_tokenizer(tokens, eos=eos, end_of_turn=end_of_turn)
    [example] = read.open(kind, [{"text": "ab"}]).train[0].examples
    assert read.tokenizer.decode(example.samples[0].tokens) == f"ab{end_of_text}"


@pytest.mark.parametrize("kind", ["text", "chat"])
def test_the_user_may_name_the_token_and_the_cache_keeps_each_apart(read, kind):
    rows = [{"text": "ab"}, {"text": "cd<|im_end|>"}]
    assert read(kind, rows) == ["a«b¶»", "c«d]»"]
    assert read(kind, rows, document_end="<|im_start|>") == ["a«b[»", "c«d]»"]
    with pytest.raises(InputError, match=r"--data.document_end: '<end>' is not a token"):
        read(kind, rows, document_end="<end>")


def test_the_cache_does_not_serve_a_token_that_another_template_chose(read):
    assert read("text", [{"text": "ab"}]) == ["a«b¶»"]
    read.tokenizer.chat_template = None
    assert read("text", [{"text": "ab"}]) == ["a«b]»"]


@pytest.mark.parametrize(("kind", "samples"), [("text", ["a«b]»", "c«d»", "d«efg]»"]), ("chat", ["a«b]»"])])
def test_a_run_that_an_earlier_release_began_keeps_its_tokens(read, kind, samples):
    rows = [{"text": "ab"}, {"text": "cdefg"}]
    read(kind, rows, max_length=4)  # this puts today's tokens into the cache
    options = DataOptions(train=rows, max_length=4, cache=str(read.cache))
    examples = open_corpus(kind, options, read.tokenizer, context=64, seed=0, earlier_rules=True).train[0].examples
    assert [read.marked(sample) for example in examples for sample in example.samples] == samples


@pytest.mark.parametrize("rows", [[CHAT], [{"text": "ab"}, CHAT]])
def test_pretraining_says_which_task_takes_chats_too(read, rows):
    with pytest.raises(InputError, match="`treadle sft` trains on chats and documents together"):
        read("text", rows)


@pytest.mark.parametrize(
    "text", ["Question\nWhy?", "Content\t5\nMore", "Problem, and its cause\nMore", "# Help\n\n| Problem | Solution |"]
)
def test_a_heading_is_not_taken_for_a_tables_header(read, tmp_path, text):
    (tmp_path / "notes.txt").write_text(text)
    assert read("chat", tmp_path / "notes.txt") == [f"{text[0]}«{text[1:]}¶»"]


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("Question,Answer\nQ,A", SHOWN_CHAT),
        ("A report\n\nquestion\tanswer\nQ\tA", SHOWN_CHAT),
        ("Id,Text\n1,ab", "a«b¶»"),
    ],
)
def test_a_table_that_is_named_as_text_is_still_read_as_rows(read, tmp_path, text, shown):
    (tmp_path / "rows.txt").write_text(text)
    assert read("chat", tmp_path / "rows.txt") == [shown]
