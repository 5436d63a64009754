"""Small slips of a new user get a message that says what to type."""

import logging

import treadle
from treadle.cli.main import main
from treadle.data.corpus import open_corpus

import tiny

ROW = {"prompt": "q", "completion": "r"}


def test_generate_refuses_to_write_json_lines_into_a_table(tmp_path, capsys):
    data = tiny.write_jsonl(tmp_path / "prompts.jsonl", [ROW])
    model = tiny.save(tmp_path / "model")
    assert main(["generate", "--model", str(model), "--data", str(data), "--to", str(tmp_path / "x.csv")]) == 2
    assert "x.jsonl" in capsys.readouterr().err
    assert not list(tmp_path.glob("*x.csv*"))


def test_a_setting_of_trl_in_a_grid_gets_its_hint(capsys):
    assert main(["sweep", "sft", "--model", "m", "--grid", "{learning_rate: [0.1, 0.2]}"]) == 2
    assert "--optim.lr" in capsys.readouterr().err


def test_one_example_is_singular(caplog):
    with caplog.at_level(logging.INFO, logger="treadle"):
        open_corpus("chat", treadle.DataOptions(train=[ROW]), tiny.tokenizer(), context=512, seed=0)
    assert "1 example, " in caplog.text
