"""A file as it is really saved gives the same tokens as a clean one, or a refusal that names the place."""

import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from treadle.data.readers import json_rows
from treadle.errors import InputError

ROWS = [
    {"question": 'Café: is 1,5 "two"; or not?', "answer": "It’s 3.5\nreally"},
    {"question": "Zürich", "answer": "007"},
    {"question": "null", "answer": "NA"},
]


def chats(rows):
    return [f"[user\n{row['question']}]\n[assistant\n«{row['answer']}]»\n" for row in rows]


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(rows, separator=",", header=None):
    out = io.StringIO()
    cells = [header or ["question", "answer"], *([row["question"], row["answer"]] for row in rows)]
    csv.writer(out, delimiter=separator, lineterminator="\n").writerows(cells)
    return out.getvalue()


def saved(folder, name, content):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return str(path)


def arrow(write):
    sink = pa.BufferOutputStream()
    with write(sink, pa.Table.from_pylist(ROWS).schema) as writer:
        writer.write_table(pa.Table.from_pylist(ROWS))
    return sink.getvalue().to_pybytes()


def zstd_with_long_window(content):
    """Compress as `zstd --long=31` does when it reads from a pipe."""
    parameters = zstandard.ZstdCompressionParameters(window_log=31)
    compressor = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    return compressor.compress(content) + compressor.flush()


ZSTD_SKIPPABLE_FRAME = b"\x50\x2a\x4d\x18\x04\0\0\0size"

FILES = {
    "clean.jsonl": jsonl(ROWS),
    "no-extension": jsonl(ROWS),
    "lines.json": jsonl(ROWS),
    "array.jsonl": json.dumps(ROWS, indent=2),
    "one-line.json": json.dumps(ROWS),
    "trailing-comma.json": json.dumps(ROWS)[:-1] + ",\n]",
    "joined-arrays.json": json.dumps(ROWS[:1], indent=1) + "\n\ufeff" + json.dumps(ROWS[1:], indent=1),
    "not-a-number.json": json.dumps([{**row, "score": float("nan")} for row in ROWS]),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "pretty-objects.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "blank-rows.jsonl": "\n \n" + jsonl(ROWS).replace("}\n", "}\n\n"),
    "joined-marks.jsonl": "".join("\ufeff" + jsonl([row]) for row in ROWS),
    "keys.jsonl": jsonl(ROWS).replace('"question"', '" Question"').replace('"answer"', '"ANSWER "'),
    "drift.jsonl": jsonl([{**row, "meta": meta} for row, meta in zip(ROWS, (1, "a", {"b": [None]}), strict=True)]),
    "cp1252.jsonl": jsonl(ROWS).encode("cp1252"),
    "utf-16-no-mark.jsonl": jsonl(ROWS).encode("utf-16-le"),
    "rows.jsonl.gz": gzip.compress(jsonl(ROWS).encode()),
    "frames.jsonl.zst": b"".join(zstandard.compress(jsonl([row]).encode()) for row in ROWS),
    "long-window.jsonl.zst": zstd_with_long_window(jsonl(ROWS).encode()),
    "pzstd.jsonl.zst": ZSTD_SKIPPABLE_FRAME + zstandard.compress(jsonl(ROWS).encode()),
    "cp1252.csv": table(ROWS).encode("cp1252"),
    "excel-hint.csv": "sep=;\n" + table(ROWS, ";"),
    "title.csv": "Questions for May,\nExported,2024-05-01\n,\n" + table(ROWS) + ",\n",
    "joined.csv": table(ROWS[:1]) + table(ROWS[1:]),
    "UPPER.CSV.GZ": gzip.compress(table(ROWS, header=[" Question ", "ANSWER"]).encode()),
    "joined-marks.csv": table(ROWS[:1]) + '\ufeff"question","answer"\n' + table(ROWS[1:]).partition("\n")[2],
    "joined-swapped.csv": table(ROWS[:2]) + "answer,question\nNA,null\n",
    "excel-unicode.txt": table(ROWS, "\t").encode("utf-16"),
    "lines.txt": jsonl(ROWS),
    "table.dat": table(ROWS),
    "rows.tsv": table(ROWS, "\t"),
    "rows.parquet": arrow(pq.ParquetWriter),
    "file.arrow": arrow(pa.ipc.new_file),
    "stream.arrow": arrow(pa.ipc.new_stream),
}


@pytest.mark.parametrize("name", FILES)
def test_every_way_of_saving_gives_the_same_tokens(read, tmp_path, name):
    assert read("chat", saved(tmp_path, name, FILES[name])) == chats(ROWS)


CELLS = st.text("ab ,;|\t\n\"'\\{}[]é€0.\u2028", min_size=1, max_size=12).filter(str.strip)


@given(
    rows=st.lists(st.fixed_dictionaries({"question": CELLS, "answer": CELLS}), min_size=1, max_size=4),
    container=st.sampled_from([",", ";", "|", "\t", "jsonl", "json"]),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    compress=st.sampled_from([bytes, gzip.compress, zstandard.compress]),
)
def test_any_text_survives_any_container(shared_read, rows, container, line_end, encoding, compress):
    if container.startswith("json"):
        name, text = f"rows.{container}", jsonl(rows) if container == "jsonl" else json.dumps(rows, indent=1)
    else:
        name, text = "rows.csv", table(rows, container)
    path = saved(shared_read.cache, name, compress(text.replace("\n", line_end).encode(encoding)))
    assert shared_read("chat", path) == chats(rows)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("café", "cp1252"),
        ("It’s “fine” – really…", "cp1252"),
        ("¿Dónde está el niño?", "cp1252"),
        ("Größe: 5 € für Äpfel", "cp1252"),
        ("très élégant à côté", "cp1252"),
        ("£5", "cp1252"),
        ("Это обычный русский текст, который сохранили в старой кодировке.", "cp1251"),
    ],
)
def test_a_guessed_encoding_is_reported_at_every_start(read, tmp_path, caplog, text, encoding):
    rows = [{"question": "plain " * 20, "answer": "ascii"}] * 600 + [{"question": "q", "answer": text}]
    path = saved(tmp_path, "rows.csv", table(rows).encode(encoding))
    assert read("chat", path)[-1] == chats(rows)[-1]
    caplog.clear()
    read.open("chat", path)
    assert f"read as {encoding}" in caplog.text


def test_a_named_encoding_is_used(read, tmp_path):
    rows = [{"question": "łódź", "answer": "a"}]
    assert read("chat", saved(tmp_path, "rows.csv", table(rows).encode("cp1250")), encoding="cp1250") == chats(rows)


def test_a_quote_in_a_joined_tsv_is_text(read, tmp_path):
    path = saved(tmp_path, "rows.tsv", 'question\tanswer\n"Hi" she said\t5" nail\n')
    assert read("chat", path) == chats([{"question": '"Hi" she said', "answer": '5" nail'}])


@pytest.mark.parametrize("cells", [['"Hi"', "a", "q", 'Say "b"'], ['"Hi', "a", "q", '5"', "q", 'a 5" nail']])
def test_one_bare_quote_shows_that_a_tsv_has_no_quoting(read, tmp_path, cells):
    rows = [{"question": q, "answer": a} for q, a in zip(cells[::2], cells[1::2], strict=True)]
    text = "question\tanswer\n" + "".join("\t".join(row.values()) + "\n" for row in rows)
    assert read("chat", saved(tmp_path, "rows.tsv", text)) == chats(rows)


def test_cells_under_no_name_are_shown_as_unused(read, tmp_path):
    corpus = read.open("chat", saved(tmp_path, "rows.csv", "question,answer,\nq,a,\nq,Yes, it is\n"))
    assert [shape.partition("; ")[2] for shape in corpus.train[0].findings.shapes] == ["", "unused: column_3"]


@pytest.mark.parametrize("text", ["Content\t5\nMore", '{"a": 1} is JSON.', "Text\nMore"])
def test_prose_is_not_taken_for_rows(read, tmp_path, text):
    assert read("text", saved(tmp_path, "book.txt", text)) == [f"{text[0]}«{text[1:]}¶»"]


def test_json_lines_named_as_text_are_not_pretrained_on_as_syntax(read, tmp_path):
    assert read("text", saved(tmp_path, "web.txt", jsonl([{"text": "ab"}, {"text": "cd"}]))) == ["a«b¶»", "c«d¶»"]


def test_an_unused_column_may_hold_what_python_cannot(read, tmp_path):
    never = pa.array([2**31 - 1] * 3, pa.date32())
    pq.write_table(pa.Table.from_pylist(ROWS).append_column("until", never), tmp_path / "rows.parquet")
    assert read("chat", tmp_path / "rows.parquet") == chats(ROWS)


def test_a_lone_row_with_a_named_column_is_not_a_wrapper(read, tmp_path):
    path = saved(tmp_path, "one.json", jsonl([{"body": "ab", "comments": [{"body": "cd"}]}]))
    assert read("text", path, text_field="body") == ["a«b¶»"]


def test_items_of_an_array_keep_their_lines_across_reads(read, tmp_path, monkeypatch):
    monkeypatch.setattr(json_rows, "_BLOCK", 7)
    assert read("chat", saved(tmp_path, "a.json", json.dumps(ROWS, indent=1))) == chats(ROWS)
    with pytest.raises(InputError, match="line 14: 'answer' is missing"):
        read("chat", saved(tmp_path, "b.json", json.dumps([*ROWS, {"question": "q", "answer": None}], indent=1)))


GOOD = jsonl(ROWS[:2])
BROKEN = {
    "cut.jsonl": (GOOD + '\n{"question": "wh', "line 4: the JSON ends inside a string"),
    "first.jsonl": ('{"question": \n' + GOOD, "line 1: the JSON ends before"),
    "number.jsonl": (GOOD + "5\n", "line 3: the row is 5"),
    "missing.jsonl": (GOOD + '{"question": "q"}\n', "line 3: the columns are 'question'"),
    "byte.jsonl": (GOOD.encode() + b'{"question": "\xff", "answer": "a"}\n', "line 3: the byte 0xFF"),
    "surrogate.jsonl": (GOOD + '{"question": "\\ud83d", "answer": "a"}\n', "line 3: .*half of a surrogate"),
    "deep.jsonl": (GOOD + '{"a":' * 70 + "1" + "}" * 70, "line 3: the row is nested deeper"),
    "deeper.jsonl": (GOOD + "[" * 100_000, "line 3: the row is nested deeper"),
    "wide.csv": (table(ROWS[:2]) + "a,b,c\n", "line 5: the row has 3 cells"),
    "short.csv": (table(ROWS[:2]) + "a\n", "line 5: 'answer' is missing"),
    "open.csv": (table(ROWS[:2]) + 'a,"b\nc\n', "line 5: a quoted cell is never closed"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_bad_row_is_refused_with_its_line_or_skipped_and_counted(read, tmp_path, caplog, name):
    content, message = BROKEN[name]
    path = saved(tmp_path, name, content)
    with pytest.raises(InputError, match=f"{name}, {message}.*--data.skip_bad_rows"):
        read("chat", path)
    assert read("chat", path, skip_bad_rows=True) == chats(ROWS[:2])
    assert "1 of 3 rows were skipped" in caplog.text


UNREADABLE = {
    "empty.jsonl": ("", "no rows"),
    "header.csv": ("question,answer\n", "no rows"),
    "twice.csv": ("question,answer,Answer\na,b,c\n", "two columns are named 'answer'"),
    "types.csv": ("body,type\na,b\nc,text\nd,e\n", "the columns are 'body', 'type'"),
    "cut.json": (json.dumps(ROWS, indent=1)[:-2], "line 13: the JSON ends before"),
    "no-comma.json": (json.dumps(ROWS, indent=1).replace("},", "}"), "line 6: a comma is missing"),
    "bare-word.json": (json.dumps(ROWS, indent=1).replace('"NA"', "NA"), "line 12: the JSON is not valid at 'NA"),
    "deep.json": ("[\n{},\n" + "[" * 100_000, "line 3: the row is nested deeper"),
    "cut.jsonl.gz": (gzip.compress(GOOD.encode())[:-12], "cannot be read"),
    "cut.jsonl.zst": (zstandard.compress(GOOD.encode())[:-5], "ends early"),
    "cut-second-frame.jsonl.zst": ((zstandard.compress(GOOD.encode()) * 2)[:-5], "ends early"),
    "damaged-second-frame.jsonl.zst": (zstandard.compress(GOOD.encode()) + b"not a frame", "cannot be read"),
    "cut.parquet": (FILES["rows.parquet"][:-20], "cannot be read as Parquet"),
    "book.xlsx": (b"PK\x03\x04rest", "is not text"),
    "pointer.parquet": ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_an_unreadable_file_is_refused_even_when_skipping(read, tmp_path, name):
    content, message = UNREADABLE[name]
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read("chat", saved(tmp_path, name, content), skip_bad_rows=True)


def test_plain_text_is_refused_in_a_task_that_needs_rows(read, tmp_path):
    with pytest.raises(InputError, match=r"notes.txt is plain text.*treadle pretrain"):
        read("pair", saved(tmp_path, "notes.txt", "Just text."), skip_bad_rows=True)


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.json"])
def test_a_row_past_the_size_limit_is_refused(read, tmp_path, monkeypatch, name):
    monkeypatch.setattr(json_rows, "MAX_ROW_CHARACTERS", 200)
    monkeypatch.setattr(json_rows, "_BLOCK", 16)
    rows = [ROWS[0], {"question": "x" * 1000, "answer": "a"}]
    with pytest.raises(InputError, match="larger than the limit"):
        read("chat", saved(tmp_path, name, jsonl(rows) if name.endswith("l") else json.dumps(rows)))


def test_a_json_file_past_its_size_limit_is_refused_before_its_end(read, tmp_path, monkeypatch):
    monkeypatch.setattr(json_rows, "MAX_JSON_CHARACTERS", 200)
    # A reader that went on to the end would complain of the missing last bytes instead.
    content = gzip.compress(json.dumps(ROWS * 30_000, ensure_ascii=False).encode())[:-4]
    with pytest.raises(InputError, match=r"rows\.json\.gz is larger than the limit of 200 .* Save it as JSON Lines"):
        read("chat", saved(tmp_path, "rows.json.gz", content))
    assert read("chat", saved(tmp_path, "rows.jsonl", jsonl(ROWS * 3))) == chats(ROWS * 3)


def test_a_bad_byte_in_plain_text_is_refused_with_its_line(read, tmp_path):
    with pytest.raises(InputError, match="line 3: the byte 0xFF"):
        read("text", saved(tmp_path, "book.txt", "é é\né\n".encode() + b"\xff"))


def test_a_lone_conversation_is_not_taken_for_a_wrapper_of_rows(read, tmp_path):
    row = {"talk": [{"role": "user", "content": "Zürich"}, {"role": "assistant", "content": "007"}]}
    assert read("chat", saved(tmp_path, "one.jsonl", jsonl([row])), text_field="talk") == chats(ROWS[1:2])


def test_a_table_that_was_copied_with_its_code_fence_gains_no_row(read, tmp_path):
    (tmp_path / "rows.csv").write_text("```csv\ntext,id\nab,1\n```\n")
    assert read("chat", tmp_path / "rows.csv") == ["a«b¶»"]
