"""A classifier's rows: which columns are read, what their labels are, and which tokens they become."""

import csv

import datasets
import pytest
import tiny_encoders

from treadle.data.corpus import open_corpus
from treadle.data.options import DataOptions
from treadle.errors import InputError
from treadle.model.labels import Labels
from treadle.tasks.label_set import LabelIds, labels_in_training_data

import tiny


@pytest.fixture(scope="module")
def tokenizer():
    return tiny_encoders.tokenizer()


@pytest.fixture
def read(tokenizer, tmp_path):
    def read(train, tokenizer=tokenizer, **options):
        options = DataOptions(train=train, cache=str(tmp_path / "cache"), **options)
        return open_corpus("labelled", options, tokenizer, context=64, seed=0)

    return read


def examples_of(corpus):
    return list(corpus.train[0].examples)


def labels_of(corpus):
    return [example.columns["label"] for example in examples_of(corpus)]


def with_labels(*labels):
    return [{"text": f"cat {number}", "label": label} for number, label in enumerate(labels)]


@pytest.mark.parametrize(
    ("row", "options", "texts", "label"),
    [
        ({"text": "a cat", "category": "x"}, {}, ["a cat"], "x"),
        ({"Review": "a cat", "Sentiment": "x", "id": 7}, {}, ["a cat"], "x"),
        ({"text": "a cat", "label": 3, "label_text": "x", "category": "y"}, {}, ["a cat"], "x"),
        ({"sms": "a cat", "label": "x", "row_id": 7}, {}, ["a cat"], "x"),
        ({"text": "a cat", "spam": True, "Unnamed: 0": 7}, {}, ["a cat"], "true"),
        ({"a": "a cat", "b": {"c": "x"}}, {"text_field": "a", "label_field": "b.c"}, ["a cat"], "x"),
        ({"hypothesis": "red dog", "premise": "a cat", "label": "x"}, {}, ["a cat", "red dog"], "x"),
        ({"text": "red dog", "title": "a cat", "label": "x"}, {"context_field": "title"}, ["a cat", "red dog"], "x"),
        ({"q": "a", "r": "dog", "label": "x"}, {"prompt_field": "q", "response_field": "r"}, ["a", "dog"], "x"),
        ({"text": "a cat", "x": 1, "y": "0", "Z": "TRUE"}, {"label_field": "x,y,z"}, ["a cat"], ["x", "Z"]),
    ],
)
def test_a_row_gets_the_tokens_that_its_tokenizer_gives_its_texts(read, tokenizer, row, options, texts, label):
    [example] = examples_of(read([row], **options))
    [sample] = example.samples
    expected = tokenizer(*texts)
    assert sample.tokens.tolist() == expected["input_ids"]
    assert sample.scored.nonzero()[0].tolist() == [len(sample.tokens) - 1]
    if len(texts) == 2:
        assert sample.token_types.tolist() == expected["token_type_ids"]
    assert example.columns["label"] == label


@pytest.mark.parametrize(
    ("cell", "options", "label"),
    [
        *((cell, {}, "1") for cell in (1, 1.0, "1", " 1.0 ", "1.0E+00")),
        *((cell, {}, "false") for cell in (False, "FALSE", "False")),
        (" card\u00a0lost ", {}, "card lost"),
        ("cafe\u0301", {}, "caf\u00e9"),
        ("[urgent]", {}, "[urgent]"),
        *((cell, {}, ["a", "b"]) for cell in (["a", "b", "a"], '["a", "b"]', "['a', 'b']")),
        ("a| b", {"label_separator": "|"}, ["a", "b"]),
        ("", {"label_separator": "|"}, []),
        ("[]", {}, []),
        ([0.0, 1.0, 1.0], {}, ["1", "2"]),
    ],
)
def test_a_label_has_one_name_however_it_is_written(read, cell, options, label):
    assert labels_of(read(with_labels(cell), **options)) == [label]


def test_labels_are_sorted_with_numbers_by_their_value(read):
    assert labels_in_training_data(read(with_labels(10, 2, -1, "b", "a"))).names == ("-1", "2", "10", "a", "b")


@pytest.mark.parametrize("form", ["data set", "parquet", "saved to disk"])
def test_a_class_label_column_gives_its_names_in_its_order(read, tmp_path, form):
    features = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=list("zyx"))})
    data = datasets.Dataset.from_list(with_labels(2, 0, -1), features=features)
    if form == "parquet":
        data.to_parquet(tmp_path / "rows.parquet")
        data = tmp_path / "rows.parquet"
    elif form == "saved to disk":
        data.save_to_disk(tmp_path / "saved")
        data = tmp_path / "saved"
    with pytest.raises(InputError, match="row 3: the label in 'label' is -1, which stands for none"):
        read(data)
    corpus = read(data, skip_bad_rows=True)
    assert labels_of(corpus) == ["x", "z"]
    assert labels_in_training_data(corpus) == Labels(names=("z", "y", "x"), multiple=False)


def test_a_spreadsheets_file_gives_what_the_clean_rows_give(read, tmp_path):
    rows = [{"review": "a cat, a dog, a hat", "sentiment": "good"}, {"review": "b dog", "sentiment": "bad"}]
    with (tmp_path / "rows.csv").open("w", encoding="utf-8-sig", newline="") as file:
        table = [["Reviews of May"], [], ["Review", "Sentiment "], *([*row.values()] for row in rows), ["", ""]]
        csv.writer(file, delimiter=";").writerows(table)
    assert read(tmp_path / "rows.csv").train[0].table.digest == read(rows).train[0].table.digest


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"text": "a", "topic": "x", "sentiment": "y"}], "the label could be any of topic, sentiment.*label_field"),
        ([{"text": "a", "id": 1}], "none is recognised as the label"),
        ([{"u": "a", "v": "b", "label": "x"}], "the text could be any of u, v.*text_field"),
        (with_labels("x", None), "row 2: the label in 'label' is missing"),
        (with_labels("x", " "), "row 2: the label in 'label' is missing"),
        ([{"text": "a", "label": "x", "source": "s"}, {"text": "b", "source": "s"}], "row 2: .*the rows before it"),
        ([{"text": " ", "label": "x"}], "the text in 'text' is empty"),
        ([{"text": "a", "title": "The cat sat down.", "label": "x"}], "text in 'title'.*context_field title"),
        ([{"messages": [{"role": "user", "content": "a"}], "label": "x"}], "no chat template"),
        (with_labels([1, 1]), "has a label twice"),
        (with_labels("x", "x"), "only the label 'x', and a classifier needs two"),
        (with_labels(0.5, 1), "predicts classes, not quantities"),
        (with_labels("Yes", "no", "yes"), "'Yes' and 'yes', which look like one"),
        (with_labels("no", "yes", "no."), "'no' and 'no.', which look like one"),
        (with_labels(0, 1, "\uff11"), "which look like one"),
        (with_labels(0, 1, "n/a"), "are numbers, but 1 of its rows have 'n/a'"),
        (with_labels("x", "#N/A"), "row 2: the label in 'label' is missing"),
        ([{"sentence2": "a", "label": "x"}], "none is recognised as the text"),
        (with_labels("a", "b", "a, b"), "whose parts are labels too.*--data.label_separator ','"),
        (with_labels(*range(30)), "30 different labels"),
    ],
)
def test_rows_that_would_train_something_else_are_refused(read, rows, message):
    with pytest.raises(InputError, match=message):
        labels_in_training_data(read(rows))


def test_text_that_the_tokenizer_cannot_read_is_counted(read):
    [warning] = (
        read([{"text": "\u732b\u72ac\u9ce5", "label": "x"}, *with_labels("y")]).train[0].findings.warnings().values()
    )
    assert warning.startswith("1 of 2 rows are mostly unknown to the tokenizer")


def test_a_stream_is_refused(read):
    with pytest.raises(InputError, match="cannot be a stream"):
        read(with_labels("x", "y"), stream=True)


@pytest.mark.parametrize(
    ("valid", "message"),
    [
        (with_labels("x", "z"), "labels that the training data lacks: 'z'. The first is in row 2"),
        (with_labels(["x"], ["x", "y"]), "row 2: the row has several labels or none"),
    ],
)
def test_a_held_out_row_that_could_never_be_right_is_refused(read, valid, message):
    corpus = read(with_labels("x", "y"), valid=valid)
    with pytest.raises(InputError, match=message):
        LabelIds(labels_in_training_data(corpus)).check(corpus, owner="the training data")


@pytest.mark.parametrize(("names", "cells"), [(("NO", "YES"), ("yes", "no")), (("LABEL_0", "LABEL_1"), (1, 0))])
def test_a_stock_classifier_may_spell_the_labels_in_its_own_way(read, names, cells):
    examples = examples_of(read(with_labels(*cells)))
    assert LabelIds(Labels(names=names, multiple=False)).targets(examples).tolist() == [1, 0]


def test_long_texts_are_cut_as_the_tokenizer_cuts_them_and_counted(read, tokenizer):
    rows = [
        {"premise": "cat " * 90, "hypothesis": "a dog", "label": "x"},
        {"premise": "a", "hypothesis": "a", "label": "y"},
    ]
    corpus = read(rows)
    [sample] = examples_of(corpus)[0].samples
    expected = tiny_encoders.tokenizer()("cat " * 90, "a dog", truncation=True, max_length=64)
    assert (sample.tokens.tolist(), sample.token_types.tolist()) == (expected["input_ids"], expected["token_type_ids"])
    assert list(corpus.train[0].findings.counts.items()) == [("were cut to 64 tokens (see --data.max_length)", 1)]
    assert tokenizer.backend_tokenizer.truncation is None  # The run's tokenizer is exported.
    assert labels_of(read(rows, overlong="drop")) == ["y"]
    with pytest.raises(InputError, match="the row has 95 tokens, and the limit is 64"):
        read(rows, overlong="refuse")


def test_a_chat_gets_the_tokens_of_its_template_and_keeps_its_end(read):
    tokenizer = tiny.tokenizer()
    short = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Go"}]
    long = [{"role": "user", "content": "x" * 99 + "end"}]
    corpus = read([{"messages": short, "label": "x"}, {"messages": long, "label": "y"}], tokenizer=tokenizer)
    expected = [tokenizer.apply_chat_template(chat, return_dict=False) for chat in (short, long)]
    tokens = [example.samples[0].tokens.tolist() for example in examples_of(corpus)]
    assert tokens == [expected[0], expected[1][:1] + expected[1][-63:]]
