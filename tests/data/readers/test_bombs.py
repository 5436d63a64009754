"""A small file that expands to a huge one is refused before it has been expanded."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from treadle.data.formats import schema
from treadle.data.readers import arrow_rows, decoding
from treadle.errors import InputError

LIMIT = 200_000
ROW = (json.dumps({"text": "é"}, ensure_ascii=False) + "\n").encode()


@pytest.fixture(autouse=True)
def small_limit(monkeypatch):
    for module in (arrow_rows, decoding, schema):
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", LIMIT)


@pytest.fixture
def decoded(monkeypatch):
    """The number of rows in each batch that is taken from a Parquet file."""
    sizes, iter_batches = [], pq.ParquetFile.iter_batches
    monkeypatch.setattr(
        pq.ParquetFile, "iter_batches", lambda *args: (sizes.append(len(b)) or b for b in iter_batches(*args))
    )
    return sizes


def parquet(folder, rows, **settings):
    pq.write_table(pa.Table.from_pylist(rows), folder / "rows.parquet", compression="zstd", **settings)
    return folder / "rows.parquet"


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("use_dictionary", [False, True])
def test_huge_parquet_rows_are_refused_from_the_metadata(read, tmp_path, decoded, nested, use_dictionary):
    texts = ["a", "b", *(str(n) * (LIMIT + 1000) for n in range(4))]
    rows = [{"messages": [{"role": "assistant", "content": text}]} if nested else {"text": text} for text in texts]
    with pytest.raises(InputError, match=r"rows 3 to 4: the row is larger than the limit .* metadata"):
        read("chat", parquet(tmp_path, rows, row_group_size=2, use_dictionary=use_dictionary))
    assert decoded == [2]


def test_a_huge_value_that_a_parquet_dictionary_repeats_is_expanded_once(read, tmp_path, decoded):
    with pytest.raises(InputError, match="row 1: the row is larger than the limit"):
        read("text", parquet(tmp_path, [{"text": "a" * 2 * LIMIT}] * 10))
    assert decoded == [1]


def test_only_the_huge_parquet_rows_are_skipped_and_large_binary_columns_do_no_harm(read, tmp_path, caplog):
    path = parquet(tmp_path, [{"text": text} for text in ("ab", "x" * 4 * LIMIT, "cd")])
    assert read("text", path, skip_bad_rows=True) == ["a«b¶»", "c«d¶»"] and "row 2" in caplog.text
    assert read("text", parquet(tmp_path, [{"text": "ab", "blob": bytes(2 * LIMIT)}])) == ["a«b¶»"]


@pytest.mark.parametrize("compress", [gzip.compress, zstandard.compress], ids=["gzip", "zstd"])
@pytest.mark.parametrize(
    ("name", "start", "blank"),
    [
        ("a.jsonl", b"", b" "),
        ("a.jsonl", ROW, b"\n"),
        ("a.json", b"[", b"\r\n\t"),
        ("a.csv", b"text,n\n", b",\n"),
        ("a.txt", "a".encode("utf-16"), b" \0"),
        ("a.parquet", b"PAR1", b"\0"),
    ],
)
def test_compressed_white_space_is_refused_long_before_its_end(read, tmp_path, compress, name, start, blank):
    # Whoever read to the end would complain of the missing last bytes instead.
    (tmp_path / name).write_bytes(compress(start + blank * 10 * LIMIT)[:-4])
    with pytest.raises(InputError, match=f"{name} cannot be read: it expands to more than 200,000 bytes of white"):
        read("text", tmp_path / name)


def test_white_space_adds_up_between_rows_and_is_harmless_below_the_limit(read, tmp_path):
    path = tmp_path / "a.jsonl.gz"
    path.write_bytes(gzip.compress(ROW + b" " * 190_000 + ROW))
    assert read("text", path) == read("text", [{"text": "é"}] * 2)
    path.write_bytes(gzip.compress((ROW + b" " * 250_000) * 5))
    with pytest.raises(InputError, match="white space"):
        read("text", path)
