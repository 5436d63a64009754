"""A folder is read whole, or by its splits, or it is refused. No file is lost, and no held-out file is trained on."""

import pytest

from treadle.data.options import DataOptions
from treadle.data.readers.sources import find_shards
from treadle.errors import InputError


def files_read(folder, names, *, role="train", pattern="", earlier_rules=False):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("text")
    shards = find_shards(f"{folder}{pattern}", role, DataOptions(), earlier_rules=earlier_rules)
    return [shard.path.relative_to(folder).as_posix() for shard in shards]


@pytest.mark.parametrize("pattern", ["", "/**/*"])
@pytest.mark.parametrize(
    "names",
    [
        ["bees.txt", "test-cricket.txt", "train-times.txt"],
        ["test-cricket.txt", "train-times.txt"],
        ["dev/setup.md", "index.md", "training.md"],
    ],
)
def test_documents_are_all_read_whatever_words_their_names_have(tmp_path, names, pattern):
    assert files_read(tmp_path, names, pattern=pattern) == names


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("wiki.train.txt", "wiki.test.txt"),
        ("train/bees.txt", "test/ants.txt"),
        ("data/train-00000-of-00002-a09b.parquet", "data/test-00000-of-00001-ffc2.parquet"),
    ],
)
def test_each_flag_reads_its_own_split(tmp_path, train, test):
    assert files_read(tmp_path, [train, test]) == [train]
    assert files_read(tmp_path, [], role="test") == [test]


@pytest.mark.parametrize(
    ("names", "pattern", "message"),
    [
        (["rows.jsonl", "test.jsonl"], "", "1 of the 2 files .* another split"),
        (["train.jsonl", "test.jsonl"], "/*.jsonl", "1 of the 2 files .* another split"),
        (["train.jsonl", "more.jsonl", "test.jsonl"], "", "1 of the 3 files .* another split"),
        (["train.txt", "more.txt", "test.txt"], "", "1 of the 3 files .* another split"),
        (["bees.txt", "ants.pdf", "wasps.docx"], "", "seems to hold data in 2 files "),
        (["a.jsonl", "b.jsonl.xz"], "", "seems to hold data in 1 file "),
    ],
)
def test_a_folder_that_would_lose_or_leak_files_is_refused(tmp_path, names, pattern, message):
    with pytest.raises(InputError, match=message):
        files_read(tmp_path, names, pattern=pattern)


def test_a_split_that_the_user_picked_is_read_and_other_files_are_counted(tmp_path, caplog):
    caplog.set_level("INFO", logger="treadle")
    assert files_read(tmp_path, ["test-1.jsonl", "test-2.jsonl", "README.md", "load.py"]) == [
        "test-1.jsonl",
        "test-2.jsonl",
    ]
    assert "describe the data are not read: README.md." in caplog.text
    assert "unknown types are not read: load.py." in caplog.text


def test_a_run_under_the_earlier_rules_keeps_its_files(tmp_path):
    names = ["bees.txt", "ants.pdf", "test-cricket.txt", "train-times.txt"]
    assert files_read(tmp_path, names, earlier_rules=True) == ["train-times.txt"]
