"""Rows of every shape are recognised without flags, and an unclear one is refused."""

import datetime
import json
from collections import UserDict

import numpy as np
import pytest

from treadle.data.formats.chat import chat_tokens, prompt_tokens
from treadle.errors import InputError

Q, A, B = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}, {"role": "assistant", "content": "B"}
ASKED = "[user\nQ]\n[assistant\n"


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [Q, A]},
        {"messages": json.dumps([Q, A])},
        {"messages": [Q, A], "prompt": "Q", "id": 7},
        {"messages": [Q], "response": "A"},
        {"messages": [{"Role": " User", "content": [{"type": "text", "text": "Q"}]}, {**A, "tool_calls": None}]},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
        {"prompt": "Q", "completion": "A"},
        {"prompt": [Q], "completion": [A]},
        {"question": "Q", "answer": "A"},
        {"instruction": "Q", "input": "", "output": "A", "text": "Q A"},
        {"input": "Q", "output": "A"},
        {"instruction": "", "input": "Q", "output": "A"},
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"messages": None, "prompt": "Q", "completion": "A"},
        {"prompt": None, "completion": None, "question": "Q", "answer": "A"},
        {"messages": "", "prompt": "Q", "completion": "A"},
        {"messages": repr([Q, A])},
        {"prompt": repr([Q]), "completion": repr([A])},
        {"prompt": json.dumps([{"id": 1, **Q}]), "completion": "A"},
        {"prompt": "Q", "completion": [Q, A]},
        {"prompt": [Q], "completion": [Q, A]},
        {"messages": [{**Q, "images": []}, A]},
        {"question": b"Q", "answer": b"A"},
        {"instruction": "Q", "output": "A", **dict.fromkeys(("input", "system", "tools", "history", "image"), np.nan)},
        {"messages": np.array([Q, {**A, "tool_calls": np.array([])}]), "tools": np.array([])},
        UserDict(messages=(Q, A)),
    ],
)
def test_a_chat_in_any_shape(read, row):
    assert read("chat", [row]) == [ASKED + "«A]»\n"]


def test_a_conversation_column_can_be_named_as_the_reply(read):
    rows = [{"question": "Q", "messages": [A]}]
    assert read("chat", rows, response_field="messages") == [ASKED + "«A]»\n"]


def test_alpaca_with_its_input_system_and_history(read):
    row = {"instruction": "Add", "input": "1 2", "output": 3, "system": "S", "history": [["Q", "A"]]}
    assert read("chat", [row]) == [f"[system\nS]\n{ASKED}«A]»\n[user\nAdd\n\n1 2]\n[assistant\n«3]»\n"]


def test_only_the_wanted_replies_are_scored(read):
    both, last = f"{ASKED}«A]»\n{ASKED}«B]»\n", f"{ASKED}A]\n{ASKED}«B]»\n"
    assert read("chat", [{"messages": [Q, A, Q, B]}]) == [both]
    assert read("chat", [{"messages": [Q, A, Q, B]}], last_reply_only=True) == [last]
    assert read("chat", [{"messages": [Q, {**A, "weight": 0}, Q, B]}]) == [last]
    assert read("chat", [{"messages": [Q, {**A, "train": False}, Q, B]}]) == [last]
    assert read("chat", [{"prompt": [Q, A, Q], "completion": [B]}]) == [last]


@pytest.mark.parametrize(
    "text", ['{"value": 3}', '{"from": "Rome", "value": 2}', '{"role": "user", "name": "Ann"}', '[{"content": "x"}]']
)
def test_a_reply_that_is_json_stays_text(read, text):
    assert read("chat", [{"question": "Q", "answer": text}]) == [f"{ASKED}«{text}]»\n"]


def test_whole_texts_are_scored_whole_with_one_eos(read):
    assert read("chat", [{"text": "abc"}, {"text": "abc<|im_end|>"}]) == ["a«bc¶»", "a«bc]»"]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [Q, A, Q], "chosen": [A], "rejected": [B]},
        {"prompt": [Q, A, Q], "chosen": "A", "rejected": "B"},
        {"chosen": [Q, A, Q, A], "rejected": [Q, A, Q, B]},
        {"prompt": "Q", "chosen": [Q, A, Q, A], "rejected": [Q, A, Q, B], "messages": [Q, A, Q, A]},
        {"prompt": [Q, A, Q], "chosen": [Q, A, Q, A], "rejected": [Q, A, Q, B]},
        {"conversations": [Q, A, Q], "chosen": {"from": "gpt", "value": "A"}, "rejected": B},
    ],
)
def test_a_pair_in_any_shape_scores_only_its_final_replies(read, row):
    assert read("pair", [row]) == [f"{ASKED}A]\n{ASKED}«A]»", f"{ASKED}A]\n{ASKED}«B]»"]
    chosen = read.open("pair", [row]).feed(1).next()[0].samples[0]
    assert chosen.tokens.tolist() == chat_tokens(read.tokenizer, [Q, A, Q, A])


def test_a_prompt_implied_by_two_texts(read):
    turn = "\n\nHuman: Q\n\nAssistant:"
    rows = [
        {"chosen": f"{turn} It is", "rejected": f"{turn} It was"},
        {"chosen": "Sky: blue", "rejected": "Sky: black"},
    ]
    assert read("pair", rows) == [f"{turn}« It is]»", f"{turn}« It was]»", "Sky:« blue]»", "Sky:« black]»"]


def test_prompts_keep_their_row_index_and_other_columns(read):
    day = datetime.date(2020, 1, 2)
    rows = [{"question": "Q", "answer": "007", "day": day}, {"oops": 1}, {"messages": [Q, A], "n": (1, None)}]
    plain, chat = read.open("prompt", rows, shuffle=False, skip_bad_rows=True, chat_prompts=False).feed(5).next()
    assert (plain.id, plain.prompt, plain.columns) == (0, "Q", {"answer": "007", "day": day})
    assert (chat.id, chat.prompt, chat.columns) == (2, [Q], {"n": (1, None)})
    assert [read.marked(example.samples[0]) for example in (plain, chat)] == ["Q", ASKED]
    for example in (plain, chat):
        assert example.samples[0].tokens.tolist() == prompt_tokens(read.tokenizer, example.prompt)


def test_prompts_from_options_and_from_pairs(read):
    assert read("prompt", [{"question": "Q"}], chat_prompts=True) == [ASKED]
    assert read("prompt", [{"question": "Q"}], system="S") == [f"[system\nS]\n{ASKED}"]
    assert read("prompt", [{"chosen": [Q, A], "rejected": [Q, B]}]) == [ASKED]


def test_token_ids_are_taken_as_they_are(read):
    ids = list(b"abcd")
    rows = [
        {"input_ids": ids},
        {"input_ids": [*ids, 0], "labels": [-100, -100, 99, 100, -100], "attention_mask": [1, 1, 1, 1, 0]},
        {"input_ids": ids, "completion_mask": [0, 0, 0, 1]},
        {"prompt_ids": ids[:2], "completion_ids": ids[2:]},
    ]
    assert read("chat", rows) == ["a«bcd»", "ab«cd»", "abc«d»", "ab«cd»"]
    assert read("text", rows[:1]) == ["a«bcd»"]
    assert read("prompt", rows[:1]) == ["abcd"]
    assert read("pair", [{"prompt_ids": [97], "chosen_ids": [98], "rejected_ids": [99]}]) == ["a«b»", "a«c»"]


def test_flags_name_the_columns(read):
    row = {"Ask Me": "Q", "solution": "B", "answer": "A", "talk": [Q, A]}
    assert read("chat", [row], prompt_field="ask me", response_field="answer") == [ASKED + "«A]»\n"]
    assert read("chat", [row], text_field="talk") == [ASKED + "«A]»\n"]
    assert read("text", [row], text_field="answer") == ["A«¶»"]


@pytest.mark.parametrize(
    ("kind", "row", "message"),
    [
        ("chat", {"problem": "Q", "solution": "B", "answer": "A"}, "'problem'.*answer or solution.*response_field"),
        ("chat", {"a": "Q", "b": "A"}, "columns are 'a', 'b'.*--data.prompt_field"),
        ("chat", {"prompt": "Q", "text": "A"}, "--data.response_field"),
        ("text", {"question": "Q", "answer": "A"}, "--data.text_field"),
        ("pair", {"messages": [Q, A]}, "chosen and rejected"),
        ("pair", {"ask": "Q", "chosen": "Yes", "rejected": "No"}, "--data.prompt_field"),
        ("chat", {"messages": [Q, {"role": "narrator", "content": "x"}]}, "message 2 has the role 'narrator'"),
        ("chat", {"messages": [Q, A] * 1001}, "limit of 2,000 messages"),
        ("chat", {"messages": [Q, A], "images": ["a.png"]}, "hold images.*--data.ignore_columns images"),
        ("chat", {"messages": [Q]}, "1 of 1 rows.*no assistant reply"),
        ("chat", {"question": "Q", "answer": " "}, "1 of 1 rows.*empty replies"),
        ("chat", {"input_ids": [1, 259]}, "259 is outside the tokenizer's range"),
        ("chat", {"input_ids": [1, 2], "labels": [2, -100]}, "not shifted"),
        ("chat", {"input_ids": [1, 2], "labels": [-100, -100]}, "no scored token"),
        ("chat", {"input_ids": [1, 2], "loss_mask": ["0", "1"]}, "other than 0 and 1"),
        ("chat", Q, "one message and not a conversation"),
        ("chat", {"prompt": json.dumps([Q, A, Q])[:-9], "completion": "A"}, "in 'prompt', the JSON ends"),
        ("chat", {"prompt": str(np.array([Q, A, Q])), "completion": "A"}, "no whole Python literal.*Parquet"),
        ("chat", {"question": {"0": "Q"}, "answer": {"0": "A"}}, "in 'question', message 1 has no role"),
        ("prompt", {"prompt": ""}, "the prompt is empty"),
    ],
)
def test_an_unclear_row_is_refused_with_what_settles_it(read, kind, row, message):
    with pytest.raises(InputError, match=message):
        read(kind, [row])


@pytest.mark.parametrize(
    ("row", "kept", "warning"),
    [
        ({"messages": [{**Q, "content": [{"type": "image_url", "image_url": "x"}]}, A]}, 1, "hold images"),
        ({"messages": [Q, A], "images": ["a.png"]}, 1, "hold images, which need a vision-language model"),
        ({"question": "Q<|im_end|>", "answer": "A"}, 2, "special token"),
        ({"question": "", "answer": "A"}, 2, "empty prompt"),
        ({"prompt": "Q" * 30, "completion": "Q" * 30 + "A"}, 2, "begins with the whole prompt"),
        ({"messages": [Q, {**A, "reasoning_content": "Hmm"}]}, 2, "reasoning"),
        ({"messages": [Q, A], "tools": [{"name": "f"}]}, 2, "written as text"),
        ({"conversations": [Q, {"from": "function_call", "value": '{"name": "look"}'}]}, 2, "written as text"),
    ],
)
def test_nothing_is_lost_in_silence(read, caplog, row, kept, warning):
    assert len(read("chat", [{"messages": [Q, A]}, row], skip_bad_rows=True)) == kept
    (line,) = caplog.messages
    assert line.startswith("1 of 2 rows") and warning in line and "row 2" in line


LENGTHS = [
    {"question": "Q", "answer": "A"},
    {"question": "Q", "answer": "A" * 9},
    {"question": "Q" * 30, "answer": "A"},
]


def test_overlong_rows_are_dropped_and_counted(read, caplog):
    assert read("chat", LENGTHS, max_length=23, overlong="drop") == [ASKED + "«A]»\n"]
    assert "2 of 3 rows were dropped as longer than 23 tokens" in caplog.text


def test_a_cut_row_never_trains_on_nothing(read, caplog):
    assert read("chat", LENGTHS, max_length=23, overlong="cut") == [ASKED + "«A]»\n", ASKED + "«AAA»"]
    assert "1 of 3 rows were cut" in caplog.text and "1 of 3 rows were dropped because they have no" in caplog.text
    with pytest.raises(InputError, match=r"no scored token.*--data\.max_length"):
        read("chat", LENGTHS, max_length=8, overlong="cut")
    assert read("prompt", [{"prompt": "abcdef"}], context=5, overlong="cut", template="none") == ["cdef"]


def test_overlong_rows_and_limits_can_be_refused(read):
    with pytest.raises(InputError, match="row 2: the row has 31 tokens"):
        read("chat", LENGTHS, max_length=23, overlong="refuse")
    with pytest.raises(InputError, match="longer than the model's context of 16"):
        read("chat", LENGTHS, max_length=23, context=16)
