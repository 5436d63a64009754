"""A column that could change what is trained is honoured or refused, and plain metadata never stops a run."""

import json
import random

import pytest

from treadle.data.corpus import open_corpus
from treadle.data.options import DataOptions
from treadle.errors import InputError

import tiny

QUESTION = "What is the capital of Zorg?"
ANSWER = "The capital of Zorg is Blip."
PASSAGE = "Zorg moved its government to Blip in the year 12."
OTHER = "First recall where the government of Zorg sits, and then name that place."
USER = {"role": "user", "content": QUESTION}
CHAT = [USER, {"role": "assistant", "content": ANSWER}]
WORSE_CHAT = [USER, {"role": "assistant", "content": "No idea."}]
QA = {"question": QUESTION, "answer": ANSWER}


def chat(question, answer=ANSWER):
    return f"[user\n{question}]\n[assistant\n«{answer}]»\n"


def refusal(read, kind, rows, **options):
    with pytest.raises(InputError) as raised:
        read(kind, rows, **options)
    return str(raised.value)


def open_with(read, kind, rows, *, columns=(), needs_verdict=False, earlier_rules=False, **options):
    options = DataOptions(train=rows, cache=str(read.cache), shuffle=False, **options)
    corpus = open_corpus(
        kind,
        options,
        read.tokenizer,
        context=4096,
        seed=0,
        columns=columns,
        needs_verdict=needs_verdict,
        earlier_rules=earlier_rules,
    )
    return list(corpus.train[0].examples)


# Each row has the columns of a public data set, and made-up cells of the same sort.
PUBLIC_CHATS = {
    "alpaca": {
        "instruction": QUESTION,
        "input": "",
        "output": ANSWER,
        "text": f"Do this.\n### {QUESTION}\n### {ANSWER}",
    },
    "dolly": {"instruction": QUESTION, "context": "", "response": ANSWER, "category": "open_qa"},
    "open-orca": {"id": "niv.242684", "system_prompt": "", "question": QUESTION, "response": ANSWER},
    "ultrachat": {"prompt": QUESTION, "prompt_id": "f0e37e9f78", "messages": CHAT},
    "no-robots": {"prompt": QUESTION, "prompt_id": "627a", "messages": CHAT, "category": "Open QA"},
    "smoltalk": {
        "messages": CHAT,
        "category": "math",
        "difficulty": "hard",
        "quality": "poor",
        "reward_model_score": -1.5,
        "conversation_tokens": 9,
    },
    "everyday": {
        "topic": "Travel",
        "subsubtopic": "Maps",
        "full_topic": "Travel/Maps",
        "prompt": OTHER,
        "completion": f"User: {QUESTION}\nAI: {ANSWER}",
        "token_length": 9,
        "messages": CHAT,
    },
    "tulu": {"id": "oasst1_5921", "messages": CHAT, "source": "ai2-adapt-dev/oasst1_converted"},
    "tulu-personas": {"id": "p_1", "prompt": QUESTION, "messages": CHAT, "constraints": ["use no comma at all."]},
    "numina": {"source": "cn_k12", "problem": QUESTION, "solution": ANSWER, "messages": CHAT},
    "open-r1": {
        "problem": QUESTION,
        "solution": OTHER,
        "answer": "Blip",
        "problem_type": "Logic and Puzzles",
        "question_type": "math-word-problem",
        "uuid": "586f",
        "is_reasoning_complete": [True, False],
        "generations": [ANSWER, OTHER],
        "correctness_math_verify": [True, False],
        "correctness_llama": None,
        "finish_reasons": ["stop"],
        "correctness_count": 1,
        "messages": CHAT,
    },
    "math": {"problem": QUESTION, "level": "Level 5", "type": "Counting & Probability", "solution": ANSWER},
    "meta-math": {"type": "GSM_Rephrased", "query": QUESTION, "original_question": OTHER, "response": ANSWER},
    "magicoder": {
        "lang": "python",
        "raw_index": 1,
        "seed": OTHER,
        "openai_fingerprint": "fp_ee",
        "problem": QUESTION,
        "solution": ANSWER,
    },
    "magpie": {
        "uuid": "a",
        "gen_input_configs": {"pre_query_template": OTHER},
        "instruction": QUESTION,
        "response": ANSWER,
        "conversations": CHAT,
        "intent": OTHER,
        "knowledge": OTHER,
        "input_quality": "good",
        "quality_explanation": OTHER,
        "input_length": 3,
    },
    "open-hermes": {
        "conversations": CHAT,
        "custom_instruction": False,
        "avatarUrl": "https://a.example/b.png",
        "title": OTHER,
        "system_prompt": None,
        "skip_prompt_formatting": False,
        "views": 3,
        "hash": [1, 2],
    },
    "wild-chat": {
        "conversation_hash": "c9",
        "conversation": CHAT,
        "turn": 1,
        "toxic": False,
        "state": "New South Wales",
        "header": {"user-agent": OTHER},
        "openai_moderation": [{"flagged": False}],
    },
    "help-steer": {"prompt": QUESTION, "response": ANSWER, "helpfulness": 0, "correctness": 0, "verbosity": 1},
    "bitext": {
        "flags": "BL",
        "instruction": QUESTION,
        "category": "ORDER",
        "intent": "cancel_order",
        "response": ANSWER,
    },
    "nemotron": {
        "input": [USER],
        "output": ANSWER,
        "reasoning": "off",
        "generator": "x",
        "used_in_training": "Ultra, Nano",
        "license": "cc-by-4.0",
    },
    "capybara": {"source": "Dove", "messages": CHAT, "num_turns": 2},
    "kto-mix": {"prompt": [USER], "completion": CHAT[1:], "label": True},
    "ultrafeedback": {
        "prompt": QUESTION,
        "prompt_id": "08",
        "chosen": CHAT,
        "rejected": WORSE_CHAT,
        "messages": CHAT,
        "score_chosen": 8.0,
        "score_rejected": 3.0,
    },
    "orca-pairs": {
        "system": "",
        "input": QUESTION,
        "chosen": ANSWER,
        "rejected": "No idea.",
        "generations": [ANSWER, "No idea."],
        "order": ["chosen", "rejected"],
        "labelling_model": "gpt",
        "labelling_prompt": [{"role": "user", "content": OTHER}],
        "raw_labelling_response": OTHER,
        "rating": [9, 1],
        "rationale": OTHER,
        "status": "unchanged",
        "original_chosen": ANSWER,
        "in_gsm8k_train": False,
    },
}
PUBLIC_TEXTS = {
    "c4": {"text": PASSAGE, "timestamp": "2019-04-25 12:57:54", "url": "https://a.example/b.jpg"},
    "fineweb": {
        "text": PASSAGE,
        "id": "<urn:uuid:39>",
        "dump": "CC-MAIN-2013-20",
        "date": "2013",
        "file_path": "s3://a/b.warc.gz",
        "language": "en",
        "language_score": 0.9,
        "token_count": 9,
    },
    "wikipedia": {"id": "12", "title": "List of the capitals of Zorg and of its moons", "text": PASSAGE},
    "banking77": {"text": PASSAGE, "category": "card_arrival"},
}


def test_public_data_sets_need_no_flag(read):
    assert read("chat", list(PUBLIC_CHATS.values())) == [chat(QUESTION)] * len(PUBLIC_CHATS)
    assert read("chat", list(PUBLIC_TEXTS.values())) == [f"Z«{PASSAGE[1:]}¶»"] * len(PUBLIC_TEXTS)
    for name, row in {**PUBLIC_CHATS, **PUBLIC_TEXTS}.items():  # alone, no row can be tolerated as a rare case
        assert len(read("chat", [row])) == 1, name
    for name in ("ultrafeedback", "orca-pairs"):
        assert len(read("pair", [PUBLIC_CHATS[name]])) == 2


@pytest.mark.parametrize(
    ("columns", "question"),
    [
        ({"context": PASSAGE}, f"{PASSAGE}\n\n{QUESTION}"),
        ({"Passage": PASSAGE}, f"{PASSAGE}\n\n{QUESTION}"),
        ({"document": PASSAGE, "contexts": ["One.", "Two."]}, f"One.\n\nTwo.\n\n{PASSAGE}\n\n{QUESTION}"),
        ({"context": QUESTION[:22]}, QUESTION),
        ({"choices": ["Blip", "Blop"]}, f"{QUESTION}\n\nA. Blip\nB. Blop"),
        ({"options": "['A)Blip', 'B)Blop']"}, f"{QUESTION}\n\nA. Blip\nB. Blop"),
        ({"choices": {"text": ["Blip", "Blop"], "label": ["1", "2"]}}, f"{QUESTION}\n\n1. Blip\n2. Blop"),
        ({"option_a": "Blip", "option_b": 7, "article": PASSAGE}, f"{PASSAGE}\n\n{QUESTION}\n\nA. Blip\nB. 7"),
        ({"A": "w", "B": "x", "C": "y", "D": "z"}, f"{QUESTION}\n\nA. w\nB. x\nC. y\nD. z"),
        ({"a": 3, "b": 4, "document": "zorg.pdf", "paragraph": 12}, QUESTION),
    ],
)
def test_a_passage_and_options_join_the_question(read, columns, question):
    assert read("chat", [QA | columns]) == [chat(question)]
    (prompt,) = read("prompt", [QA | columns], chat_prompts=False)
    assert prompt == question


def test_squad_is_trained_on_its_context_and_first_answer(read):
    answers = {"text": ["Blip", "in Blip"], "answer_start": [29, 26]}
    row = {"id": "57", "title": "Zorg", "context": PASSAGE, "question": QUESTION, "answers": answers}
    assert read("chat", [row]) == [chat(f"{PASSAGE}\n\n{QUESTION}", "Blip")]


def test_a_pair_gets_its_context_on_both_sides(read):
    row = {"context": "C", "prompt": "Q", "chosen": "A", "rejected": "B"}
    assert read("pair", [row]) == [chat("C\n\nQ", side).strip() for side in "AB"]


def test_a_prompt_that_both_sides_of_a_pair_repeat_is_seen_once(read):
    row = {"prompt": QUESTION, "chosen": f"{QUESTION} Blip", "rejected": f"{QUESTION} Blop"}
    assert read("pair", [row]) == [chat(QUESTION, side).strip() for side in (" Blip", " Blop")]


def test_a_reasoning_column_is_the_replys_reasoning(read):
    as_message = {"messages": [USER, {**CHAT[1], "reasoning_content": OTHER}]}
    (expected,) = read("chat", [as_message])
    assert OTHER in expected
    assert read("chat", [{"Question": QUESTION, "Complex_CoT": OTHER, "Response": ANSWER}]) == [expected]


@pytest.mark.parametrize(
    ("row", "name"),
    [
        (QA | {"what_the_agent_knew": PASSAGE}, "what_the_agent_knew"),
        (QA | {"wissen": "Blip ist die Hauptstadt."}, "wissen"),
        (QA | {"背景": "佐格的首都在十二年迁到了布利普"}, "背景"),
        (QA | {"db_schema": "cities(name)"}, "db_schema"),
        (QA | {"source_document": PASSAGE}, "source_document"),
        (QA | {"context": {"title": ["Zorg"], "sentences": [[PASSAGE]]}}, "context"),
        (QA | {"documents": [PASSAGE]}, "documents"),
        ({"messages": CHAT, "context": PASSAGE}, "context"),
        ({"messages": CHAT, "retrieved": [PASSAGE]}, "retrieved"),
        ({"prompt": [USER], "completion": ANSWER, "context": PASSAGE}, "context"),
    ],
)
def test_text_that_the_model_would_not_see_is_refused_with_the_flags_that_settle_it(read, row, name):
    message = refusal(read, "chat", [row], skip_bad_rows=True)
    assert f"--data.context_field {name}" in message
    assert f"--data.ignore_columns {name}" in message
    assert read("chat", [row], ignore_columns=name) == [chat(QUESTION)]
    (with_context,) = read("chat", [row], context_field=name)
    assert with_context.endswith(chat(QUESTION).replace("[user\n", "\n\n"))
    (example,) = open_with(read, "prompt", [row], ignore_columns=name)
    assert example.columns[name] == row[name]
    assert len(read("prompt", [row])) == 1


def test_columns_of_any_name_are_judged_by_what_they_hold(shared_read):
    generator = random.Random(0)
    for _ in range(4):
        name = "".join(generator.choices("bcdfgjklmpqvwxz", k=7))
        for cell in (3, 0.5, True, "7", "web_forum", "2024-01-02T03:04:05", "https://a.example/b?c", ["en", "de"]):
            assert shared_read("chat", [QA | {name: cell}], stream=True) == [chat(QUESTION)]
        for cell in (PASSAGE, [PASSAGE], {"inner": PASSAGE}):
            assert f"--data.ignore_columns {name}" in refusal(shared_read, "chat", [QA | {name: cell}], stream=True)


def test_a_rare_sentence_in_a_column_of_tags_is_only_a_warning(read, caplog):
    rows = [QA | {"area": "maps"}] * 19 + [QA | {"area": OTHER}]
    assert len(read("chat", rows)) == 20
    assert "1 of 20 rows have text in 'area'" in caplog.text


@pytest.mark.parametrize(
    ("kind", "row", "advice"),
    [
        ("chat", QA | {"image_path": "cat.png"}, "--data.image_field image_path"),
        ("chat", QA | {"file_name": "cat.png"}, "--data.image_field file_name"),
        ("chat", QA | {"choices": ["Blip", "Blop"], "answer": 1}, "from 0 or from 1"),
        ("chat", QA | {"is_correct": False}, "--data.label_field is_correct"),
        ("chat", QA | {"weight": "70 kg"}, "--data.ignore_columns weight"),
        ("chat", {"messages": CHAT, "reasoning": OTHER}, "reasoning_content"),
        ("chat", {"messages": CHAT, "history": [["Hello", "Hi"]]}, "--data.ignore_columns history"),
        ("chat", {"messages": CHAT, "chat_template": "other"}, "--data.template"),
        ("chat", {"messages": CHAT, "loss_mask": [1, 1, 1]}, "for each message, or for each reply"),
        ("chat", {"messages": [{"role": "system", "content": "T"}, *CHAT], "system": "S"}, "ignore_columns system"),
        ("chat", {"text": PASSAGE, "summary": ANSWER}, "--data.prompt_field text --data.response_field summary"),
        ("chat", {"text": PASSAGE, "sentiment": "happy"}, "treadle classify"),
        ("pair", {"chosen": CHAT, "rejected": WORSE_CHAT, "margin": 2}, "--data.ignore_columns margin"),
        ("pair", {"chosen": CHAT, "rejected": WORSE_CHAT, "label": 0}, "--data.ignore_columns label"),
        ("pair", {"prompt": OTHER, "chosen": CHAT, "rejected": WORSE_CHAT}, "not in their conversations"),
        ("pair", {"chosen": "Sky: blue", "rejected": "Sky: red", "system": "S"}, "--data.ignore_columns system"),
        ("text", {"input_ids": [1, 2, 3], "labels": [-100, 2, 3]}, "--data.ignore_columns labels"),
    ],
)
def test_other_columns_that_could_change_the_training_are_refused(read, kind, row, advice):
    assert advice in refusal(read, kind, [row])


@pytest.mark.parametrize(("good", "bad"), [(1, 0), ("1", "0"), (1, -1), ("yes", "no"), ("good", "bad")])
def test_a_label_that_may_be_a_class_is_refused_until_a_flag_settles_it(read, good, bad):
    rows = [{"prompt": "Q", "completion": "A", "label": good}, {"prompt": "Q", "completion": "B", "label": bad}]
    message = refusal(read, "chat", rows)
    assert "treadle classify" in message
    assert "--data.label_field label" in message
    assert read("chat", rows, label_field="label") == [chat("Q", "A")]
    assert read("chat", rows, ignore_columns="label") == [chat("Q", "A"), chat("Q", "B")]


def test_texts_with_classes_are_refused_in_fine_tuning_and_not_in_pretraining(read):
    rows = [{"text": "Fine", "label": 1}]
    message = refusal(read, "chat", rows)
    assert "treadle classify" in message
    assert "--data.prompt_field text --data.response_field label" in message
    assert read("chat", rows, prompt_field="text", response_field="label") == [chat("Fine", "1")]
    assert read("text", rows) == ["F«ine¶»"]


def test_ktos_labels_are_all_checked_before_training(read):
    kto = {"columns": ["label"], "needs_verdict": True}
    rows = [{"prompt": "Q", "completion": "A", "label": number % 2} for number in range(400)]
    rows[389]["label"] = -1
    with pytest.raises(InputError, match=r"1 of 400 rows have a label that is neither.*row 390"):
        open_with(read, "chat", rows, **kto)
    assert open_with(read, "chat", rows[389:390], columns=["label"])[0].columns == {"label": -1}
    rows = [{"prompt": "Q", "completion": "A", "thumb": word} for word in ("Good", "bad")]
    examples = open_with(read, "chat", rows, label_field="thumb", **kto)
    assert [example.columns for example in examples] == [{"label": 1}, {"label": 0}]


@pytest.mark.parametrize(
    ("row", "flags"),
    [
        ({"chosen_messages": CHAT, "rejected_messages": WORSE_CHAT, "_dataset_name": "x", "extra_info": "{}"}, {}),
        ({"prompt": QUESTION, "won": ANSWER, "lost": "No idea."}, {"chosen_field": "won", "rejected_field": "lost"}),
        ({"prompt": QUESTION, "edit": ANSWER, "rejected": "No idea."}, {"chosen_field": "edit"}),
    ],
)
def test_a_pairs_columns_are_recognised_or_named(read, row, flags):
    assert read("pair", [row], **flags) == [chat(QUESTION).strip(), chat(QUESTION, "No idea.").strip()]
    assert read("chat", [row], **flags) == [chat(QUESTION)]


def test_sampled_replies_are_never_swapped_for_the_gold_answer(read):
    sampled = {"prompt_id": 0, "prompt": QUESTION, "text": ANSWER, "truncated": False}
    cut_off = sampled | {"text": "The cap", "truncated": True}
    assert read("chat", [sampled, cut_off]) == [chat(QUESTION), f"[user\n{QUESTION}]\n[assistant\n«The cap»"]
    assert read("chat", [sampled | {"answer": None, "turns": [], "extras": {"why": OTHER}}]) == [chat(QUESTION)]
    rows = [sampled | {"answer": "Blip"}]
    assert "could be text or answer. Name the column with --data.response_field" in refusal(read, "chat", rows)
    assert read("chat", rows, response_field="text") == [chat(QUESTION)]
    assert read("chat", rows, response_field="answer") == [chat(QUESTION, "Blip")]
    rows = [sampled | {"turns": [CHAT[1], *CHAT]}]
    assert "--data.response_field turns" in refusal(read, "chat", rows)
    assert read("chat", rows, response_field="turns") == [chat(QUESTION) * 2]


def test_every_unused_column_is_listed_or_counted(read):
    (description,) = read.open("chat", [QA | {f"n{number:02}": 1 for number in range(45)}]).train[0].findings.shapes
    assert description.endswith("n38, n39 and 5 more")


def test_one_refusal_names_every_fault_of_every_source(read, tmp_path):
    rows = [QA | {"label": 0, "background": PASSAGE}] * 3 + [QA | {"answer": None}] * 2 + [QA | {"answer": "A" * 99}]
    train = tmp_path / "train.jsonl"
    tiny.write_jsonl(train, rows)
    with train.open("a") as file:
        file.write(json.dumps(QA)[:-5])
    valid = [{"prompt": "Q", "question": "Q", "answer": "A", "solution": "A"}]
    lines = refusal(read, "chat", train, valid=valid, max_length=100).split("\n")
    expected = [
        "the prompt could be prompt or question, and the reply could be answer or solution",
        "3 of 7 rows have a 'label'",
        "3 of 7 rows have text in 'background'",
        "train.jsonl, line 4: 'answer' is missing. 2 of 7 rows",
        "train.jsonl, line 7: ",
        "1 of 7 rows would be dropped as longer than 100 tokens",
        "--data.ignore_columns label,background",
    ]
    assert len(lines) == len(expected)
    for line, part in zip(lines, expected, strict=True):
        assert part in line


@pytest.mark.parametrize(("kind", "options"), [("chat", {}), ("prompt", {}), ("chat", {"stream": True})])
def test_more_than_a_tenth_of_the_rows_is_dropped_only_when_asked(read, kind, options):
    short = [{"prompt": "Q", "completion": "A"}]
    long = [{"prompt": "Q" * 50, "completion": "A"}]
    assert len(read(kind, short * 18 + long * 2, max_length=40, **options)) == 18
    rows = short * 17 + long * 3
    assert "3 of 20 rows would be dropped" in refusal(read, kind, rows, max_length=40, **options)
    assert "the valid list, row 18" in refusal(read, kind, short, valid=rows, max_length=40, **options)
    assert len(read(kind, rows, max_length=40, overlong="drop", **options)) == 17


def test_a_run_under_the_earlier_rules_keeps_its_rows_and_tokens(read):
    rows = [
        QA | {"context": PASSAGE, "reasoning": OTHER, "background": PASSAGE, "label": -1, "margin": 2},
        {"prompt": "Q", "completion": "B", "label": 0},
        {"prompt_id": 0, "prompt": "Q", "text": "Sampled", "truncated": True, "answer": "Gold"},
        {"prompt": "Q" * 200, "completion": "A"},
    ]
    examples = open_with(read, "chat", rows, earlier_rules=True, max_length=100)
    assert [read.marked(example.samples[0]) for example in examples] == [chat(QUESTION), chat("Q", "Gold")]
