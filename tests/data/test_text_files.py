import pytest

from advlib import InputError
from advlib.data.text_files import read_labels

NAMES = ["a/1.png", "a/café, noir.png", "b/1.png", "b/2.png"]


def read(text, tmp_path, encoding="utf-8"):
    (tmp_path / "labels.csv").write_bytes(text.encode(encoding))
    return read_labels(tmp_path / "labels.csv", NAMES)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        'a/1.png,2\n"café, noir.png",1\n2.png,1',
        "sep=;\r\nMy, set\r\n;;\r\nNo;Y;File\r\n1;2,0;a\\1.png\r\n;;\r\n2;1;café, noir.png\r\n3;1;2.png\r\n;;\r\n",
        "id\tclass\tnote\n./a/1.png\t 2 \t\ncafé, noir\t1\tdark\n2\t1\t\n2\t1\tagain",
    ],
)
def test_a_table_as_spreadsheets_save_it(text, encoding, tmp_path):
    assert read(text, tmp_path, encoding) == {0: "2", 1: "1", 3: "1"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "names none of the images"),
        ("3.png,cat\n2.png,dog", "row 1 .* '3.png' is not among the images"),
        ("2.png,dog\n1.png,cat", "row 2 .* fits 2 images"),
        ("2.png,dog\n2.png,cat", "row 2 .* a second label"),
        ("2.png,dog\na/1.png,", "row 2 .* no label"),
        ("file,mine,yours\n2.png,dog,cat", "2 columns that could hold the labels"),
        ("2.png", "0 columns that could hold the labels"),
    ],
)
def test_an_ambiguous_table_says_why(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(text, tmp_path)


def read_numbered(text, tmp_path):
    (tmp_path / "labels.csv").write_text(text)
    return read_labels(tmp_path / "labels.csv", ["0.png", "1.png", "2.png"])


@pytest.mark.parametrize(
    "text",
    [
        ",file,label\n0,2.png,1\n1,0.png,2\n2,1.png,0",
        "label,file\n1,2.png\n2,0.png\n0,1.png",
        "label,file\n1,2\n2,0\n0,1",
        "Labels,,\nno,file,label\n0,2.png,1\n1,0.png,2\n2,1.png,0",
    ],
)
def test_numbers_in_other_columns_are_not_taken_for_file_names(text, tmp_path):
    assert read_numbered(text, tmp_path) == {2: "1", 0: "2", 1: "0"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (",id,label\n0,2,cat\n1,0,dog\n2,1,fox", "2 columns that could name the images"),
        ("Labels,,\nno,file,digit\n1,0.png,7\n2,1.png,5", "2 columns that could hold the labels"),
        ("id,label\nzz,cat\n0,dog", "row 2 .* 'zz' is not among the images"),
    ],
)
def test_numbers_that_leave_a_doubt_are_refused(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_numbered(text, tmp_path)
