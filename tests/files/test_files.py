import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ptxgym.files import (
    FileError,
    Format,
    cached_bytes,
    read_matrices,
    read_table,
    read_text,
    write_text,
)
from ptxgym.files.reading import decode_text

THING = Format("thing", 2)


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    write_text(tmp_path / "kept", "old")

    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_text(tmp_path / "kept", "new")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("kept", "old")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, ending):
    (tmp_path / "text").write_bytes(f"café{ending}b\xa0c{ending}".encode(encoding))
    assert read_text(tmp_path / "text") == "café\nb c\n"


@pytest.mark.parametrize(
    ("data", "cause"), [(b"\x7fELF\0", "binary"), (b"x" * 11, "limit of 10"), (None, "No such")]
)
def test_what_is_not_text_is_named(tmp_path, data, cause):
    if data:
        (tmp_path / "file").write_bytes(data)
    with pytest.raises(FileError, match=cause):
        read_text(tmp_path / "file", limit=10)


def test_formats_know_their_name_and_version(tmp_path):
    THING.write_arrays(tmp_path / "a", {"size": 3}, {"x": np.arange(3)})
    fields, arrays = THING.read_arrays(tmp_path / "a")
    assert (fields, arrays["x"].tolist()) == ({"size": 3}, [0, 1, 2])
    with pytest.raises(FileError, match="version 2"):
        Format("thing", 1).read_arrays(tmp_path / "a")
    with pytest.raises(FileError, match="not a other file"):
        Format("other", 2).read_arrays(tmp_path / "a")


def test_nothing_is_unpickled(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.array([print], object))
    with pytest.raises(FileError, match="allow_pickle"):
        THING.read_arrays(tmp_path / "a.npz")


def test_a_cache_that_cannot_be_written_still_answers(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PTXGYM_CACHE", str(tmp_path / "file"))
    assert cached_bytes("section", b"key", lambda: b"built") == b"built"


def test_the_cache_stays_within_its_size(tmp_path, monkeypatch):
    monkeypatch.setenv("PTXGYM_CACHE", str(tmp_path))
    monkeypatch.setattr("ptxgym.files.cache.MAX_SECTION_BYTES", 1000)
    for key in range(10):
        cached_bytes("section", bytes([key]), lambda: bytes(300))
    assert len(list((tmp_path / "section").iterdir())) == 3


def test_few_writes_scan_the_cache_and_it_never_outgrows_its_size(tmp_path, monkeypatch):
    monkeypatch.setenv("PTXGYM_CACHE", str(tmp_path))
    monkeypatch.setattr("ptxgym.files.cache.MAX_SECTION_BYTES", 20_000)
    scans, scan = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda folder: scans.append(folder) or scan(folder))
    for key in range(300):
        cached_bytes("section", str(key).encode(), lambda: bytes(68))  # 100 with its checksum
        assert len(os.listdir(tmp_path / "section")) <= 200
    assert len(os.listdir(tmp_path / "section")) >= 180
    assert sum(Path(folder).name == "section" for folder in scans) <= 12


@pytest.mark.parametrize("tally", [None, b"", b"\xff?"])
def test_a_cache_without_its_running_total_is_counted_again(tmp_path, monkeypatch, tally):
    monkeypatch.setenv("PTXGYM_CACHE", str(tmp_path))
    monkeypatch.setattr("ptxgym.files.cache.MAX_SECTION_BYTES", 1000)
    write_text(old := tmp_path / "section" / "old", "x" * 900)
    os.utime(old, (0, 0))
    if tally is not None:
        (tmp_path / "section.bytes").write_bytes(tally)
    cached_bytes("section", b"key", lambda: bytes(300))
    assert [x.stat().st_size for x in (tmp_path / "section").iterdir()] == [332]


@pytest.mark.parametrize(
    "text",
    [
        'x,y,kind\n1.5,-2,"tall, red"\n3,4,\n5,6,short\n',
        "word;x;y;kind\na;1,5;-2;tall\nb;3;4;short\nc;5;6;short\n",
        "1.5 \N{MINUS SIGN}2 tall\n3 4 short\n5 6 short",
        "x,y,kind,colour\n1.5,-2,tall,red\n3,4,short,\n5,6,short,blue\n",
        'word,tag,x,y\n"a, b",noun,1.5,-2\nc,verb,3,4\n1984,noun,5,6\n',
        "id,word,x,y\n1,a,1.5,-2\n2,1984,3,4\n3,b,5,6\n",
        "x\tkind\ty\tgroup\n1.5\ttall\t-2\tC1\n3\tshort\t4\tC2\n5\tn/a\t6\tcluster 3\n",
        "a b 1.5 -2 c d\ne f 3 4 g h\ni j 5 6 k l\n",
        "Title,,,\nname,x,y,kind\na,1.5,-2,tall\nb,3,4,short\nc,5,6,short\n",
        "1.5,-2,tall,\n3,4,short,\n5,6,short,\n",
        "x,y,kind\n1.5,-2,tall,\n3,4,short\n5,6,short,,\n",
        "word;x;y;kind;\na;1,5;-2;tall;\nb;3;4;short;\nc;5;6;short;\n",
        'the 1.5 -2\n" 3 4\nof 5 6\n',
    ],
)
def test_columns_of_words_are_left_out(tmp_path, text):
    (tmp_path / "table").write_text(text, "utf-8")
    assert read_table(tmp_path / "table", labelled=True)[1].tolist() == [[1.5, -2], [3, 4], [5, 6]]


@pytest.mark.parametrize(
    "text",
    [
        "x,y,z\n0,1,n/a\n0,2,NA\n",
        "1,2\n3,oops\n",
        "a,1\nb,\nc,3\n",
        'x,y\n"1,5","2,5"\n',
        "a,1,2,b\nc,oops,3,d\n",
        "1,2,tall,\n3,short,\n4,5,short,\n",
        "1,2,tall\n3,,short\n4,5,short\n",
        "x,y,z\n1,2,USD 1.50\n3,4,USD 2.50\n",
    ],
)
def test_a_missing_number_is_not_taken_for_a_note(tmp_path, text):
    (tmp_path / "table").write_text(text)
    with pytest.raises(FileError, match="line 2"):
        read_table(tmp_path / "table", labelled=True)


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("x,y\n0.3,NA\n0.6,0.8\n", 2),
        ("x,y\n3,oops\n6,8\n", 2),
        ("x,y\nNA,NA\n0.6,0.8\n", 2),
        ("x,y\nNA,0.3\nNA,0.4\n0.6,0.8\n", 2),
        ("x,y,z\n3\n6,8,1\n", 2),
        ("x;y\n#DIV/0!;0,3\n0,6;0,8\n0,8;0,6\n", 2),
        ("0.3,\n0.6,0.8\n", 1),
        ("0.3 ?\n0.6 0.8\n", 1),
        ("0.3,O.4\n0.6,0.8\n", 1),
    ],
)
def test_a_first_row_with_a_fault_is_not_taken_for_a_header(tmp_path, text, line):
    (tmp_path / "table").write_text(text)
    with pytest.raises(FileError, match=f"line {line}"):
        read_table(tmp_path / "table", labelled=True)


@pytest.mark.filterwarnings("error")
def test_a_line_that_may_be_a_header_or_a_row_is_named(tmp_path):
    def rows(text):
        (tmp_path / "table").write_text(text)
        return len(read_table(tmp_path / "table", labelled=True)[1])

    with pytest.warns(UserWarning, match="line 1 is ambiguous.*for a header"):
        assert rows("0,1\n0.6,0.8\n") == 1
    with pytest.warns(UserWarning, match="line 2 is ambiguous.*for a row"):
        assert rows("# points\n0,1\n1,0\n") == 2
    assert rows("x,y\n0,1\n0.6,0.8\n") == 2 and rows(",0,1\n0,0.6,0.8\n1,0.8,0.6\n") == 2
    assert rows("Run 3\nx y z\nm m m\n1 2 3\n4 5 6\n") == 2


@given(st.text("ab 01,\n#\xe9\xb5\u2013\u20ac\u2212\u4e2d", max_size=30))
def test_valid_text_is_never_taken_for_another_encoding(text):
    for data in (text.encode(), text.encode("utf-16"), ("\ufeff" + text).encode("utf-16-be")):
        assert decode_text(Path("x"), data) == text
    narrow = text.encode("cp1252", "ignore") + b"\xe9 "
    assert decode_text(Path("x"), narrow) == narrow.decode("cp1252")


def test_a_comment_in_an_unknown_code_page_does_not_spoil_the_code(tmp_path):
    (tmp_path / "f.cu").write_bytes("// \u95a2\u6570\u3002\nint x;".encode("shift_jis"))
    assert read_text(tmp_path / "f.cu").split("\n")[1] == "int x;"


def test_matrices_are_read_with_their_lines(tmp_path):
    (tmp_path / "m").write_text('# A\n1, 2  # first\n3\t"4";\n\n\n0,5; \u22121\n', "utf-8")
    found = [(where, x.tolist()) for where, x in read_matrices(tmp_path / "m")]
    assert found == [("line 2", [[1, 2], [3, 4]]), ("line 6", [[0.5, -1]])]
