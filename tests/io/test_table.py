"""CSV files as spreadsheets save them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from l1sel.io.label_columns import LabelColumns
from l1sel.io.number_parsing import CellParseError, parse_numbers
from l1sel.io.tabular import read_table
from l1sel.io.text import read_sentences

PLAIN_CSV = "size,age,price\n1200.5,-3,0.25\n80,4,1.5\n"


def read_content(tmp_path, content, target=("price",), columns=(), decimal=None, classes=()):
    path = tmp_path / "rows.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    table = read_table(path, LabelColumns(target, None, decimal, lambda: classes), columns)
    return [table.x.tolist(), table.y.tolist()]


@pytest.mark.parametrize(
    "content",
    [
        PLAIN_CSV,
        PLAIN_CSV.encode("utf-8-sig"),
        PLAIN_CSV.replace(",", "\t").encode("utf-16"),
        PLAIN_CSV.replace("size", "Größe").encode("cp1252"),
        PLAIN_CSV.replace("\n", "\r\n"),
        PLAIN_CSV.replace("\n", "\r"),
        PLAIN_CSV.replace("\n", ",,\n") + ",,,,\n",
        PLAIN_CSV.replace(",", " , ").upper(),
        "Homes, by price\n\n" + PLAIN_CSV.replace("\n", "\n\n"),
        "sep=;\nsize;age;price\n1.200,5;-3;0,25\n80;4;1,5\n",
        'size,age,price\n"1,200.5",\u22123,2.5E-01\n80,+4,1.5\n',
        'size,age,price\n"1200,5",-3,"0,25"\n80,4,"1,5"\n',
        "size,remarks,age,price\n1200.5,seen twice,(3),0.25\n80,,4,1.5\n",
        ",size,age,price\n0,1200.5,-3,0.25\n1,80,4,1.5\n",
        "price,size,age\n0.25,1200.5,-3\nprice,size,age\n1.5,80,4",
    ],
)
def test_every_form_gives_the_same_numbers(tmp_path, content):
    assert read_content(tmp_path, content) == [[[1200.5, -3], [80, 4]], [[0.25], [1.5]]]


def test_columns_targets_and_the_decimal_mark_can_be_chosen(tmp_path):
    content = "name;a;b;c;d\nfirst;1,234;TRUE;3;4\n"
    assert read_content(tmp_path, content, ["d", "c"], ["b", "a"], ",") == [[[1, 1.234]], [[4, 3]]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a;price\n1,234;2\n", "line 2, column 'a': '1,234' could be 1234 or 1.234"),
        ("a;price\n1,5;2,5\n1.5;2\n", "line 3, .*another decimal mark"),
        (PLAIN_CSV + "7,,1\n", "line 4, column 'age': the cell is empty"),
        (PLAIN_CSV + "Total,1,1.75\n", "line 4, column 'size': 'Total' is not a plain number"),
        (PLAIN_CSV + "nan,1,1\n", "'nan' is not a plain number"),
        (PLAIN_CSV + "1,2\n", "line 4 has 2 cells"),
        (PLAIN_CSV + "1,200.5,2,3\n", "line 4 has 4 cells"),
        ("a,b\n1,2\n", "no column is named 'price'; the columns are 'a', 'b'"),
        ("price,a,price\n1,2,3\n", "2 columns are named"),
        ("a,,price\n1,2,3\n", "column 2 has no name"),
        ("a,price\n", "no rows"),
        ("a,price,b\n1,2\n3,4\n", "column 'b' has a name and no values"),
        ("a,b,price\n1,,2\n3,,4\n", "column 'b' has a name and no values"),
        ("a,price\n1,\n3,\n", "column 'price' has a name and no values"),
        ("a,price\n1,low\n3,high\n", "line 2, column 'price': 'low' .* --classes"),
        ("n,a,price\nx,1,2\ny,3,5\nTotal,4,7\n", "line 4 holds totals"),
        ("n,a,price\nx,1,2\ny,3,5\nSubtotal,4,7\nz,9,9\n", "line 4 holds totals"),
        ("n,a,price\nAverage,2,3.5\nx,1,2\ny,3,5\n", "line 2 holds totals"),
        ("a,price\n" + "1,2\n3,5\n" * 3 + "12,21\n", "line 8 holds totals"),
    ],
)
def test_an_invalid_file_is_rejected_with_its_cause(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read_content(tmp_path, content)


@pytest.mark.parametrize(
    ("name", "encoding"), [("Größe", "cp1252"), ("coût", "cp1252"), ("цена", "cp1251")]
)
def test_a_name_is_found_in_a_legacy_encoding(tmp_path, name, encoding):
    content = f"a;{name}\r\n" + "0.25;1.5\r\n" * 300
    assert read_content(tmp_path, content.encode(encoding), [name])[1] == [[1.5]] * 300


def test_a_grade_named_average_is_no_row_of_averages(tmp_path):
    content = "grade,a,price\ngood,1,2\nbad,3,5\nAverage,8,1\n"
    assert read_content(tmp_path, content)[1] == [[2], [5], [1]]


def test_classes_may_be_named(tmp_path):
    content = "a,price\n1,Low\n2,very_high\n3,cheap\n"
    assert read_content(tmp_path, content, classes=["very high", "low, cheap"])[1] == [1, 0, 1]
    assert read_content(tmp_path, "a,price\n1,5\n2,1\n", classes=list("12345"))[1] == [4, 0]
    with pytest.raises(ValueError, match=r"line 4, .*'cheap' is not one of .*'low', 'very high'"):
        read_content(tmp_path, content, classes=["low", "very high"])


TEXTS = ['"Café" , she said', '" never closed', "so , so"]


@pytest.mark.parametrize(
    ("content", "target"),
    [
        ('text,y\n"""Café"" , she said",0\n""" never closed",1\n"so , so",0\n', ["y"]),
        ('y\ttext\n0\t"Café" , she said\n1\t" never closed\n0\tso , so\n', ["y"]),
        ('y\ttext\n0\t"""Café"" , she said"\n1\t""" never closed"\n0\tso , so\n', ["y"]),
        ('text\n"Café" , she said\n" never closed\nso , so\n', []),
        ('text\n"""Café"" , she said"\n""" never closed"\n"so , so"\n', []),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_sentences_keep_their_quotation_marks_and_accents(tmp_path, content, target, encoding):
    (path := tmp_path / "rows.csv").write_text(content, encoding)
    texts, y, _ = read_sentences(path, ["text"], LabelColumns(target))
    assert texts == [TEXTS]
    assert y is None if not target else y.flatten().tolist() == [0, 1, 0]


def test_a_stray_quotation_mark_does_not_join_sentences(tmp_path):
    (path := tmp_path / "rows.csv").write_text('text,y\nfine,1\n"open,0\nnext,1\n"a, b",0\n')
    with pytest.raises(ValueError, match="line 3 has a stray quote"):
        read_sentences(path, ["text"], LabelColumns(["y"]))


def test_the_encoding_of_sentences_is_not_guessed(tmp_path):
    (path := tmp_path / "rows.csv").write_text("text,y\nとても良い映画でした,1\n", "shift_jis")
    with pytest.raises(ValueError, match="pass --encoding"):
        read_sentences(path, ["text"], LabelColumns(["y"]))
    sentences = read_sentences(path, ["text"], LabelColumns(["y"], encoding="shift_jis"))
    assert sentences.texts == [["とても良い映画でした"]]


@given(
    st.lists(st.from_regex(r"[+-]?[0-9]{0,4}[.,]?[0-9]{0,3}([eE]-?[0-9]?)?", fullmatch=True)),
    st.sampled_from([None, ".", ","]),
    st.booleans(),
)
def test_plain_numbers_read_the_same_on_the_fast_and_the_slow_path(cells, decimal, comma_separated):
    def try_parse(extra):
        try:
            return parse_numbers([*cells, extra], decimal, comma_separated).tolist()
        except CellParseError as error:
            return error.index, str(error)

    assert try_parse("1") == try_parse("TRUE")
