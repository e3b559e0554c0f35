"""Files as users save them give the same samples, or a message that names the cause."""

import gzip
import sys
from pathlib import Path
from unittest.mock import Mock, patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.samples import files_at, found, load_splits, read_all
from trainer.config import Config
from trainer.core.errors import UserError
from trainer.data.discovery.listing import Lister
from trainer.data.sources.arrow_cache import Converted
from trainer.data.transforms.encoder import Encoder
from trainer.data.transforms.parsing.labels import LabelFormat

TABLE = pa.table(
    {
        "label": [1, 0, 1],
        "price": [1.5, None, -3e4],
        "user": ["007", "7", None],
        "tags": [["a", "b,c"], [], ["12e45678"]],
        "slot": [0, 9, None],
    }
)
CSV = 'label,price,user,tags,slot\n1,1.5,007,"a|b,c",0\n0,,7,,9\n1,-3e4,,12e45678,\n'


def config_for(path, **data):
    return Config.model_validate(
        {
            "data": {"train": str(path), "label": "label", "dense": ["price"]} | data,
            "tables": {
                "t": {"rows": 10**9, "dim": 4},
                "s": {"rows": 10, "dim": 4, "ids": "direct"},
            },
            "features": {
                "user": {"table": "t"},
                "tags": {"table": "t", "separator": "|"},
                "slot": {"table": "s"},
            },
        }
    )


def samples(path, **data):
    return repr(read_all(config_for(path, **data)).to_pydict())  # as text, NaN equals NaN


@pytest.fixture
def expected(tmp_path):
    pq.write_table(TABLE, tmp_path / "clean.parquet")
    return samples(tmp_path / "clean.parquet")


def test_reading_does_not_keep_searching_for_a_missing_module(tmp_path, expected):
    finder = Mock(**{"find_spec.return_value": None})
    with patch.object(sys, "meta_path", [finder, *sys.meta_path]):
        assert samples(tmp_path / "clean.parquet") == expected
    assert {call.args[0] for call in finder.find_spec.call_args_list} == set()


NOTED = (
    'label,price,user,tags,slot,note\n1,1.5,007,"a|b,c",0,"Well, so, yes, no, or, not\n2,000 x"\n'
    "0,,7,,9,\n1,-3e4,,12e45678,,\n"
)
SEMICOLONS = CSV.replace(",", ";").replace("b;c", "b,c")
TEXTS = {
    "unused-text.csv": NOTED.encode(),
    "clean.csv": CSV.encode(),
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "WINDOWS.CSV": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "blank-lines.csv": ("\n" + CSV.replace("\n", "\n\n  \n")).encode(),
    "empty-rows.csv": (CSV + ",,,,\n,,,,\n").encode(),
    "no-last-newline.csv": CSV.strip().encode(),
    "tabs.tsv": CSV.replace(",", "\t").replace("b\tc", "b,c").encode(),
    "semicolons.csv": SEMICOLONS.encode(),
    "header.csv": CSV.replace("label,price", ' Label ,"PRICE"').encode(),
    "pandas.csv": (
        b',slot,label,price,user,tags\n0,0.0,True,1.5,007,"a|b,c"\n1,9.0,False,NaN,7.0,\n'
        b"2,,1.0,-30000.0,,12e45678\n"
    ),
}


@pytest.mark.parametrize("name", TEXTS)
def test_text_gives_the_same_samples_as_parquet(tmp_path, expected, name):
    (tmp_path / name).write_bytes(TEXTS[name])
    assert samples(tmp_path / name) == expected


def test_folders_globs_uris_and_lists_give_the_same_samples(tmp_path, expected):
    parts = {"day=2/part-0.parquet": TABLE[:2], "day=3/part-0.parquet": TABLE[:0]}
    parts["day=10/part-0.parquet"] = TABLE[2:].select(TABLE.column_names[::-1])
    folder = tmp_path / "my [spark] data"
    for name, part in parts.items():
        (folder / name).parent.mkdir(parents=True)
        pq.write_table(part, folder / name)
    (folder / "_SUCCESS").touch()
    (folder / "day=2" / ".part-0.parquet.crc").touch()

    assert samples(folder) == samples(f"{folder}/") == samples(f"file://{folder}") == expected
    assert samples(tmp_path / "my*" / "day=*" / "*.parquet") == expected
    assert samples(tmp_path / "**" / "part-?.parquet") == expected
    assert samples(folder, train=[str(folder / name) for name in parts]) == expected


def test_columns_that_are_only_folders_names_are_read_too(tmp_path):
    table = TABLE.set_column(2, "user", [["a/b c", "7", None]])
    pq.write_table(table.take([1, 2, 0]), tmp_path / "clean.parquet")
    pq.write_to_dataset(table, tmp_path / "parts", partition_cols=["label", "user"])
    assert samples(tmp_path / "parts") == samples(tmp_path / "clean.parquet")

    pq.write_table(TABLE.set_column(4, "slot", [[3] * 3]), tmp_path / "clean.parquet")
    (folder := tmp_path / "label=9" / "Slot=3").mkdir(parents=True)
    (folder / "part.csv").write_text(CSV.replace("slot", "other"))
    assert samples(folder) == samples(tmp_path / "clean.parquet")


def test_dictionaries_large_types_and_floats_give_the_same_samples(tmp_path, expected):
    text = pa.dictionary(pa.int8(), pa.large_string())
    types = [pa.bool_(), pa.float32(), text, pa.large_list(pa.large_string()), pa.float64()]
    table = TABLE.cast(pa.schema(zip(TABLE.column_names, types, strict=True)))
    table.to_pandas().set_axis([5, 3, 8]).to_parquet(tmp_path / "pandas.parquet")
    pq.write_table(table, tmp_path / "arrow.parquet")
    assert samples(tmp_path / "arrow.parquet") == samples(tmp_path / "pandas.parquet") == expected


def test_a_decimal_comma_is_read_once_it_is_declared(tmp_path, expected):
    path = tmp_path / "german.csv"
    path.write_text(
        SEMICOLONS.replace("1.5", "1,5").replace("-3e4", "-30.000").replace(";7;", ";7,0;")
    )
    assert samples(path, decimal="comma") == expected
    path.write_text(SEMICOLONS.replace("1.5", "1.500"))
    assert samples(path, decimal="point") == expected
    path.write_text(SEMICOLONS)
    with pytest.raises(UserError, match=r"row 1, column 'price': '1.5' has a decimal point"):
        samples(path, decimal="comma")


@pytest.mark.parametrize("user", ["192.168.100.200", "1.42", "1.425a"])
def test_an_id_with_points_that_is_no_number_is_text_under_semicolons_too(tmp_path, user):
    (tmp_path / "a.csv").write_text(CSV.replace(",7,", f",{user},"))
    (tmp_path / "b.csv").write_text(SEMICOLONS.replace(";7;", f";{user};"))
    assert samples(tmp_path / "a.csv") == samples(tmp_path / "b.csv")


def test_rows_with_the_wrong_number_of_fields_are_skipped_and_counted_if_asked(tmp_path, expected):
    (path := tmp_path / "torn.csv").write_text(CSV.replace("\n0", "\n1,2\n\n0") + "0,1,2,3,4,5\n")
    for _ in ("converted", "from the cache"):
        assert samples(path, bad_rows="skip") == expected
        assert load_splits(config_for(path, bad_rows="skip")).skipped == {"train": 2}


@pytest.mark.parametrize("repeats", [1, 10**5])
def test_skipping_bad_rows_hides_neither_a_short_header_nor_a_stray_quote(tmp_path, repeats):
    header, rows = SHORT_HEADER.split("\n", 1)
    (path := tmp_path / "short.csv").write_text(f"{header}\n{rows * repeats}")
    with pytest.raises(UserError, match=r"line 2: .* none is skipped.* the header lacks a name"):
        samples(path, bad_rows="skip")
    path.write_text(CSV + '0,"1,2,3,4\n0,1,2,3,4\n0,1,2,3,4"\n')
    with pytest.raises(UserError, match=r"line 5: .*closing quote"):
        samples(path, bad_rows="skip")


@pytest.mark.parametrize(
    ("where", "held"), [("end", range(80, 100)), ("spread", [n for n in range(100) if n % 10 > 7])]
)
def test_a_share_of_the_training_files_is_held_out(tmp_path, where, held):
    rows = pa.concat_tables([TABLE] * 34)[:100].set_column(1, "price", [np.arange(100)])
    for n, part in enumerate((rows[:9], rows[9:85], rows[85:])):
        pq.write_table(part, tmp_path / f"{n}.parquet", row_group_size=7)
    config = config_for(tmp_path, valid_share=0.2, valid_from=where)
    assert read_all(config, "valid")["dense0"].to_pylist() == [*held]
    assert read_all(config)["dense0"].to_pylist() == [n for n in range(100) if n not in held]
    with pytest.raises(UserError, match="of 100 rows leaves none to validate on"):
        read_all(config_for(tmp_path, valid_share=0.001))


def test_a_huge_row_group_is_converted_like_text(tmp_path, expected, monkeypatch):
    monkeypatch.setattr("trainer.data.sources.parquet.MAX_SEEKABLE_GROUP_ROWS", 2)
    (source,) = load_splits(config_for(tmp_path / "clean.parquet")).datasets["train"].sources
    assert isinstance(source, Converted)
    assert samples(tmp_path / "clean.parquet") == expected


def test_a_broken_link_in_a_folder_is_not_skipped(tmp_path, expected):
    (tmp_path / "moved.parquet").symlink_to(tmp_path / "nowhere")
    with pytest.raises(UserError, match=r"moved\.parquet cannot be read"):
        samples(tmp_path)


def test_a_relative_path_becomes_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.csv").touch()
    files = Lister(pytest.fail).files(["./a.csv", "*.csv"], "data.train")
    assert [file.path for file in files] == [str(tmp_path / "a.csv")] * 2


def criteo_config(path):
    return Config.model_validate(
        {
            "data": {"train": str(path), "label": "label", "dense": ["I1", "I13"]},
            "tables": {"t": {"rows": 1000, "dim": 4}},
            "features": {"C1": {"table": "t"}, "C26": {"table": "t"}},
        }
    )


@pytest.mark.parametrize("name", ["train.txt", "train.tsv.gz", "day_0.gz"])
def test_criteo_text_needs_no_header(tmp_path, name):
    rows = [["1", "5", *[""] * 11, "-1", "68fd1e64", *['"'] * 24, "12e45678"], ["0", *[""] * 39]]
    text = "".join("\t".join(row) + "\n" for row in rows).encode()
    (tmp_path / name).write_bytes(gzip.compress(text) if name.endswith(".gz") else text)
    label, first, last, *bags = read_all(criteo_config(tmp_path / name)).to_pydict().values()
    assert label == [1, 0]
    np.testing.assert_array_equal([first, last], [[5, np.nan], [-1, np.nan]])
    assert bags == [[[753], []], [[426], []]]


def test_a_stray_quote_is_noticed_without_labels_too(tmp_path):
    encoder = Encoder((), ("a",), ())

    def rows(text):
        (tmp_path / "rows.csv").write_text(text)
        (file,) = files_at([tmp_path / "rows.csv"], encoder)
        return sum(map(len, file.read(encoder)))

    assert rows('a,note,b\n5,"one, two, three\nfour, five",6\n7,x,8\n') == 2
    for text in ('a,note,b\n5,"x,6\n7,y,8\n\n9,z",3\n', 'a,b,note\n5,6,"x\r\n7,8,y\r\n'):
        with pytest.raises(UserError, match=r"row 1, column 'note'.*closing quote"):
            rows(text)


@pytest.mark.parametrize(("kind", "label"), [("number", "7"), ("class", "sad"), ("binary", "")])
def test_a_stray_quote_is_noticed_where_labels_are_not_0_and_1(tmp_path, kind, label):
    formats = (("label", LabelFormat(kind, is_optional=True)),)
    encoder = Encoder(("label",), ("a",), (), label_formats=formats)
    path = tmp_path / "rows.csv"
    path.write_text(f'label,note,a\n0,a,5\n1,"b,6\n{label},c,7\n{label},d",8\n')
    with pytest.raises(UserError, match=r"row 2, column 'note'.*closing quote"):
        list(files_at([path], encoder)[0].read(encoder))


def test_criteo_text_without_labels_is_refused(tmp_path):
    (tmp_path / "test.txt").write_text("\t".join(["7"] * 39) + "\n")
    with pytest.raises(UserError, match="with 39 columns, has no column 'label'"):
        read_all(criteo_config(tmp_path / "test.txt"))


def test_the_text_cache_is_reused_until_the_file_or_the_config_changes(tmp_path):
    def cached(**data):
        (source,) = load_splits(config_for(tmp_path / "a.csv", **data)).datasets["train"].sources
        return source, Path(source.path).stat().st_mtime_ns

    (tmp_path / "a.csv").write_text(CSV)
    first = cached()
    assert cached() == first
    assert cached(dense=[])[0].path != first[0].path
    (tmp_path / "a.csv").write_text(CSV + "0,1,1,1,1\n")
    assert cached()[0].rows == 4


LONG = CSV + "0,1,2,3,4\n" * 500_000
SHORT_HEADER = CSV.replace("\n1", "\n1,1").replace("\n0", "\n0,0")
BAD_TEXTS = {
    "column.csv": (CSV.replace("user", "usr"), "no column 'user'.*Did you mean 'usr'"),
    "unlabelled.csv": (CSV.replace("label", "y"), "no column 'label', which data.label names"),
    "twice.csv": (CSV.replace("slot", "user"), "has 2 columns 'user'"),
    "label.csv": (CSV.replace("0,,7", "2,,7"), "row 2, column 'label': '2' is not a label"),
    "two.csv": (CSV.replace("0,,7", "-1,,7").replace("1.5", "x"), "row 1, column 'price'"),
    "gap.csv": (CSV.replace("0,,7", ",,7"), "row 2, column 'label': an empty value is not a"),
    "comma.csv": (CSV.replace("1.5", '"1,5"'), "row 1, column 'price': '1,5' is not a number"),
    "range.csv": (LONG + "0,1,2,3,10\n", "row 500004, column 'slot': '10' is out of range"),
    "fields.csv": (LONG + "0,1\n", "line 500005: it has 2 fields, but the header has 5"),
    "lines.csv": ("\n" + NOTED + "\n\n0,1\n", "line 9: it has 2 fields"),
    "short-header.csv": (SHORT_HEADER, "line 2: it has 6 fields.*the header lacks a name"),
    "one-line.csv": ("x," * 2**22, "line 1: it is over 4 MiB"),
    "decimal.csv": (SEMICOLONS.replace("1.5", "1,5"), "'1,5' may have a decimal comma"),
    "float-id.csv": (SEMICOLONS.replace(";7;", ";7,0;"), "'7,0' may have a decimal comma"),
    "decimal.tsv": (SEMICOLONS.replace("1.5", "1,5").replace(";", "\t"), "a decimal comma"),
    "grouped-id.csv": (SEMICOLONS.replace(";7;", ";1.425;"), "'1.425' may be an id with its"),
    "thousands.csv": (SEMICOLONS.replace("1.5", "1.500"), "'1.500' may have a point between"),
    "bag.csv": (
        CSV + "0,1,2," + "7|" * 10**6 + "7,4\n",
        "row 4, column 'tags': it has 1,000,001 ids",
    ),
    "quote.csv": (CSV + '0,1,2,3,"4\n0,1,2,3,4\n', "row 4.*closing quote"),
    "stray.csv": (NOTED.replace('\n2,000 x"', ""), "row 1, column 'note'.*closing quote"),
    "endless.csv": (CSV + '0,1,2,3,"' + "x" * 10**7, "after row 3: a row is over 4 MiB"),
    "spaced.csv": (CSV.replace("007", ' "007"'), "space before its quote"),
    "title.csv": ("Clicks\n" + CSV.replace("label", "y"), r"\(line 2\) has no column 'label'"),
    "only-empty-rows.csv": (CSV.splitlines()[0] + "\n,,,,\n", "data.train is empty"),
    "header-only.csv": (CSV.splitlines()[0], "data.train is empty"),
    "empty.csv": ("", "data.train is empty"),
    "utf16.csv": (CSV.encode("utf-16-le"), "data.encoding or --encoding"),
    "latin1.csv": (CSV.replace("007", "é").encode("latin1"), "data.encoding or --encoding"),
    "cut.csv.gz": (gzip.compress(LONG.encode())[:-30], "cannot be read"),
    "text.parquet": (CSV, "cannot be read"),
    "clicks.xlsx": (CSV, "Set data.format"),
}


@pytest.mark.parametrize("name", BAD_TEXTS)
def test_a_bad_text_file_is_refused_with_the_cause(tmp_path, name):
    content, message = BAD_TEXTS[name]
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UserError, match=message) as error:
        samples(tmp_path / name)
    assert name in str(error.value)


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("label", 2, "row 3001, column 'label': 2 is not a label"),
        ("label", None, "row 3001, column 'label': an empty value"),
        ("slot", 10, "row 3001, column 'slot': 10 is out of range"),
    ],
)
def test_a_fault_deep_in_parquet_is_found_from_its_footer(tmp_path, column, value, message):
    bad = pa.Table.from_pylist([TABLE.to_pylist()[0] | {column: value}], TABLE.schema)
    table = pa.concat_tables([TABLE] * 1000 + [bad, TABLE])
    pq.write_table(table, tmp_path / "late.parquet", row_group_size=500)
    config = config_for(tmp_path / "late.parquet")
    with pytest.raises(UserError, match=message):
        found(config)


def test_a_bad_label_in_the_test_data_is_found_before_training(tmp_path, expected):
    table = pa.concat_tables([TABLE] * 4000).set_column(0, "label", [[0.0, 1.0] * 5999 + [0.5, 1]])
    pq.write_table(table, tmp_path / "test.parquet")
    config = config_for(tmp_path / "clean.parquet", test=str(tmp_path / "test.parquet"))
    with pytest.raises(UserError, match=r"row 11999, column 'label': 0\.5 is not a label"):
        found(config)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE[:0], "data.train is empty"),
        (TABLE.drop_columns("price"), "no column 'price', which data.dense names"),
        (
            TABLE.set_column(1, "price", TABLE["tags"]),
            "row 1, column 'price': 'a' is not a finite number",
        ),
        (TABLE.set_column(2, "user", [pa.array([1] * 3, pa.timestamp("ms"))]), "not an id"),
        (TABLE.set_column(2, "user", [[{"a": 1}] * 3]), "type struct.* is not an id"),
    ],
    ids=["empty", "column", "list", "time", "struct"],
)
def test_a_bad_parquet_file_is_refused_with_the_cause(tmp_path, table, message):
    pq.write_table(table, tmp_path / "bad.parquet")
    with pytest.raises(UserError, match=message):
        samples(tmp_path / "bad.parquet")
