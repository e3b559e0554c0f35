"""Every format, compression, encoding and way to write a label gives the samples of Parquet."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather, orc

from tests.support.samples import found, read_all
from tests.trainer.data.test_dataset import CSV, SEMICOLONS, TABLE, config_for, samples
from trainer.core.errors import UserError

HEADER, ROWS = CSV.split("\n", 1)
COLUMNS = HEADER.split(",")
TABS = CSV.replace(",", "\t").replace('"a|b\tc"', "a|b,c")
JSON_LINES = "".join(json.dumps(row) + "\n" for row in TABLE.to_pylist())


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    pq.write_table(TABLE, path := tmp_path_factory.mktemp("clean") / "clean.parquet")
    return samples(path)


def saved(write):
    write(TABLE, file := io.BytesIO())
    return file.getvalue()


def as_stream(table, file):
    with pa.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table, max_chunksize=1)


def packed(text, codec):
    with pa.CompressedOutputStream(sink := pa.BufferOutputStream(), codec) as stream:
        stream.write(text.encode())
    return sink.getvalue().to_pybytes()


def with_labels(yes, no):
    return CSV.replace("\n1,", f"\n{yes},").replace("\n0,", f"\n{no},")


def without_nulls(row):
    return {name: value for name, value in row.items() if value is not None}


TWINS = {
    "rows.jsonl": JSON_LINES,
    "windows.ndjson": ("\n" + JSON_LINES + "\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "spark.json": "\n".join(json.dumps(without_nulls(row)) for row in TABLE.to_pylist()),
    "pandas.jsonl": TABLE.to_pandas().to_json(orient="records", lines=True),
    "nan.jsonl": JSON_LINES.replace("null", "NaN").replace("{", '{"x": "a \\" NaN", '),
    "mixed.jsonl": JSON_LINES.replace('"7"', "7").replace('"price": null', '"price": "n/a"'),
    "unused-mixed.jsonl": JSON_LINES.replace(": 0}", ': 0, "x": {"a": 1}}').replace(
        "9}", '9, "x": {"a": "b"}}'
    ),
    "wide.jsonl": JSON_LINES.encode("utf-16"),
    "rows.jsonl.zst": packed(JSON_LINES, "zstd"),
    "part.snappy.orc": saved(orc.write_table),
    "rows.feather": saved(feather.write_feather),
    "stream.arrow": saved(as_stream),
    "rows.csv.zst": packed(CSV, "zstd"),
    "rows.csv.bz2": packed(CSV, "bz2"),
    "little-endian.txt": b"\xff\xfe" + TABS.replace("\n", "\r\n").encode("utf-16-le"),
    "big-endian.csv": b"\xfe\xff" + CSV.encode("utf-16-be"),
    "title.csv": 'Clicks of "March\n\nExported on 2024-03-01, 12:00\n' + CSV,
    "padded-title.csv": "Clicks,,,,\n,,,,\n" + CSV,
    "title-with-a-name.csv": "label, price\n" + CSV,
    "sep.csv": "sep=;\n" + SEMICOLONS,
    "odd-sep.csv": "sep=~\r\n" + SEMICOLONS.replace(";", "~"),
    "yes.csv": with_labels("Yes", " no"),
    "t.csv": with_labels("t", "f"),
    "y.csv": with_labels("Y", "N"),
    "signed.csv": with_labels("+1", "-1") + ",,,,\n",
    "arrays.csv": TABLE.to_pandas().to_csv(),
    "lists.csv": TABLE.to_pandas().assign(tags=TABLE["tags"].to_pylist()).to_csv(index=False),
}


def write(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("name", TWINS)
def test_an_ordinary_file_gives_the_samples_of_its_clean_twin(tmp_path, expected, name):
    assert samples(write(tmp_path / name, TWINS[name])) == expected


@pytest.mark.parametrize(
    ("name", "format"),
    [("rows.jsonl", "jsonl"), ("part.snappy.orc", "orc"), ("rows.feather", "arrow")],
)
def test_a_file_with_no_ending_is_read_in_the_declared_format(tmp_path, expected, name, format):
    assert samples(write(tmp_path / "000000_0", TWINS[name]), format=format) == expected


def test_json_keeps_ids_that_look_like_times_or_exceed_int64(tmp_path):
    table = TABLE.set_column(2, "user", [["2024-03-01", "2024-03-02", None]])
    table = table.set_column(
        3, "tags", [pa.array([[2**64 - 1, 5], [], [2**63]], pa.list_(pa.uint64()))]
    )
    pq.write_table(table, tmp_path / "clean.parquet")
    write(tmp_path / "rows.jsonl", "\n".join(map(json.dumps, table.to_pylist())))
    assert samples(tmp_path / "rows.jsonl") == samples(tmp_path / "clean.parquet")


def test_json_values_may_change_type_or_be_absent_far_into_a_file(tmp_path):
    early = json.dumps(
        {"label": 0, "price": 1, "user": None, "tags": [], "slot": 1, "x": "." * 900}
    )
    late = json.dumps({"label": 1, "price": 1.5, "user": "a", "tags": ["b"]})
    read = read_all(
        config_for(write(tmp_path / "a.jsonl", f"{early}\n" * 5000 + f"{late}\n" * 10**5))
    )
    assert read["dense0"].to_pylist() == [1] * 5000 + [1.5] * 10**5
    assert [len(read[f"bags{n}"].flatten()) for n in range(3)] == [10**5, 10**5, 5000]


def test_latin_1_is_read_once_it_is_named_and_utf_8_is_not_taken_for_it(tmp_path):
    text = CSV.replace("007", "café")
    clean = samples(write(tmp_path / "clean.csv", text))
    assert samples(write(tmp_path / "old.csv", text.encode("latin-1")), encoding="latin-1") == clean
    marked = write(tmp_path / "marked.csv", text.encode("utf-8-sig"))
    assert samples(marked, encoding="latin-1") == clean
    with pytest.raises(UserError, match=r"clean\.csv is UTF-8.*--encoding, to utf-8"):
        samples(tmp_path / "clean.csv", encoding="latin-1")
    with pytest.raises(UserError, match=r"old\.csv is not ASCII"):
        samples(tmp_path / "old.csv", encoding="ascii")


def test_a_header_in_another_encoding_is_not_called_a_missing_column(tmp_path):
    path = write(tmp_path / "a.csv", CSV.replace("price", "größe").encode("cp1252"))
    with pytest.raises(UserError, match=r"data\.encoding or --encoding"):
        samples(path, dense="größe")
    assert len(read_all(config_for(path, dense="größe", encoding="cp1252"))) == 3


@pytest.mark.parametrize(
    "text",
    [ROWS, "\n" + ROWS, "Clicks, by day\n" + ROWS, "sep=,\n" + ROWS, TABS.split("\n", 1)[1], CSV],
)
def test_given_columns_serve_a_file_with_or_without_a_header(tmp_path, expected, text):
    assert samples(write(tmp_path / "a.csv", text), columns=COLUMNS) == expected


def test_too_few_or_too_many_given_columns_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"line 1: it has 5 fields, but data\.columns .* names 6"):
        samples(write(tmp_path / "a.csv", ROWS), columns=[*COLUMNS, "more"])


def test_two_delimiters_that_both_fit_the_given_columns_are_refused(tmp_path):
    text = "1;1,5;7,0;a,b,c;0\n"
    with pytest.raises(UserError, match="both ',' and ';' may separate its fields"):
        samples(write(tmp_path / "a.csv", text), columns=COLUMNS)
    read = read_all(config_for(tmp_path / "a.csv", columns=COLUMNS, decimal="comma"))
    assert read["dense0"].to_pylist() == [1.5]


def with_titles(rows, first_quote):
    titles = (f'"Big {n}' if n >= first_quote and n % 7 == 0 else f"Film {n}" for n in range(rows))
    return TABS.split("\n")[0] + "\n" + "".join(f"1\t1\t{title}\ta\t0\n" for title in titles)


def test_tabs_with_an_open_quote_on_whole_rows_are_read_without_quoting(tmp_path):
    path = write(tmp_path / "a.tsv", with_titles(30, first_quote=1))
    write(tmp_path / "b.csv", CSV.split("\n")[0] + '\n1,1,"""Big 7",a,0\n')
    notes = []
    found(config_for(path), notes.append)
    assert "line 9" in notes[0]
    read = read_all(config_for(path))
    assert (len(read), read[7:8]) == (30, read_all(config_for(tmp_path / "b.csv")))


def test_a_late_open_quote_is_refused_with_its_line_and_a_remedy_that_works(tmp_path):
    path = write(tmp_path / "a.tsv", with_titles(70_100, first_quote=70_000))
    for rows in ("refuse", "skip"):
        with pytest.raises(
            UserError, match=r"Line 70002 is the first.*data\.quoting, or --quoting"
        ):
            samples(path, bad_rows=rows)
    assert len(read_all(config_for(path, quoting="none"))) == 70_100


def test_tabs_keep_their_quoting_around_a_text_of_several_lines(tmp_path, expected):
    header, first, *rest = TABS.splitlines()
    lines = [f"{header}\tnote", f'{first}\t"two\nlines"', *(f"{row}\t" for row in rest)]
    assert samples(write(tmp_path / "a.tsv", "\n".join(lines))) == expected


def test_signed_labels_in_parquet_and_in_one_of_two_label_columns(tmp_path, expected):
    table = TABLE.set_column(0, "label", [[1, -1, 1]]).append_column("liked", [[0, 1, 1]])
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=1)
    assert samples(tmp_path / "a.parquet") == expected
    both = read_all(config_for(tmp_path / "a.parquet", label=["label", "liked"]))
    assert (both["label0"].to_pylist(), both["label1"].to_pylist()) == ([1, 0, 1], [0, 1, 1])


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([[1, -1, 0]], r"0\.parquet, row 2, column 'label': -1 is not a label"),
        ([[-1, -1, -1]], r"0\.parquet, row 1, column 'label': -1 is not a label"),
        ([[1, 0, 1], [-1, -1, 1]], r"1\.parquet, row 1, column 'label': -1 is not a label"),
        ([[-1, 1, 1], [1, 0, 1]], r"1\.parquet, row 2, .* the first rows have -1 and 1"),
    ],
)
def test_minus_one_is_no_label_beside_zero_or_alone(tmp_path, parts, message):
    for n, labels in enumerate(parts):
        pq.write_table(TABLE.set_column(0, "label", [labels]), tmp_path / f"{n}.parquet")
    with pytest.raises(UserError, match=message):
        samples(tmp_path)


REFUSED = {
    "bare.csv": (ROWS, r"seems to have no header.*data\.columns or --columns"),
    "value-like-a-name.csv": (CSV.replace("label", "y").replace(",7,", ",label,"), r"\(line 1\)"),
    "swallowed.csv": (with_labels("yes", "no") + 'no,1,2,3,"4\nno,1,2,3,4\n', "closing quote"),
    "array.json": (json.dumps(TABLE.to_pylist()), "is not JSON Lines"),
    "indented.json": (json.dumps(TABLE.to_pylist()[0], indent=1), "is not JSON Lines"),
    "torn.jsonl": (JSON_LINES[:-9], "row 3: .* is not a JSON object"),
    "latin.jsonl": (JSON_LINES.replace("007", "é").encode("latin-1"), "--encoding"),
    "long.jsonl": (JSON_LINES + json.dumps({"user": "x" * 2**22}), "over 1 MB"),
    "longish.jsonl": (JSON_LINES + json.dumps({"user": "x" * 2**20}), "over 1 MB"),
    "empty.jsonl": ("", "is empty"),
    "cut.orc": (saved(orc.write_table)[:-9], "cannot be read"),
    "cut.feather": (saved(feather.write_feather)[:-9], "cannot be read"),
    "cut.csv.zst": (packed(CSV, "zstd")[:-5], "cannot be read"),
    "cut-in-a-letter.csv": (CSV.encode("utf-16")[:-1], "is not UTF-16"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_faulty_file_of_any_format_is_refused_with_the_cause(tmp_path, name):
    content, message = REFUSED[name]
    with pytest.raises(UserError, match=message) as error:
        samples(write(tmp_path / name, content))
    assert name in str(error.value)


def test_a_header_that_lacks_one_of_the_given_columns_is_not_read_as_a_row(tmp_path):
    with pytest.raises(UserError, match="has no column 'user'"):
        samples(write(tmp_path / "a.csv", CSV.replace("user", "usr")), columns=COLUMNS)


def test_tabs_with_text_after_a_closing_quote_keep_their_quotes(tmp_path):
    pq.write_table(TABLE.set_column(2, "user", [['"Weird" Al', "7", None]]), tmp_path / "a.parquet")
    tabs = write(tmp_path / "b.tsv", TABS.replace("007", '"Weird" Al'))
    assert samples(tabs) == samples(tmp_path / "a.parquet")


def test_a_part_of_json_may_omit_a_column_that_is_null_in_all_its_rows(tmp_path, expected):
    for n, row in enumerate(TABLE.to_pylist()):
        write(tmp_path / f"part-{n}.json", json.dumps(without_nulls(row)))
    assert samples(tmp_path) == expected
