"""Click logs as they arrive: every row is read, or the error names the cause."""

import bz2
import gzip
import lzma
import zlib

import pytest

from kit import assert_trees_equal
from purestep.examples import _criteo


def text(category="a1"):
    rows = [[str(n % 2), *[str(n)] * 13, *[f"c{n}"] * 26] for n in range(6)]
    rows[2][14] = category
    return "".join("\t".join(row) + "\n" for row in rows)


def read(folder, content, name="log", **options):
    (folder / name).write_bytes(content)
    return _criteo.read(folder / name, 1000, **options)


@pytest.mark.parametrize("category", ['"a1', 'a"1', '"a"1', '"'])
def test_a_stray_quote_is_part_of_its_cell(tmp_path, category):
    found = read(tmp_path, text(category).encode())
    assert found["label"].tolist() == [0, 1] * 3
    assert found["categories"][2, 0] == zlib.crc32(category.encode()) % 1000


def test_cells_may_all_be_quoted(tmp_path):
    quoted = "".join('"' + line.replace("\t", '","') + '"\n' for line in text().splitlines())
    assert_trees_equal(read(tmp_path, quoted.encode()), read(tmp_path, text().encode()))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_read_once_it_is_named(tmp_path, encoding):
    content = text("café").encode(encoding)
    with pytest.raises(SystemExit, match=r"not in the encoding utf-8.*--encoding"):
        read(tmp_path, content)
    expected = read(tmp_path, text("café").encode())
    assert_trees_equal(read(tmp_path, content, encoding=encoding), expected)


@pytest.mark.parametrize(("suffix", "library"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_a_compressed_file_that_is_cut_short_or_damaged_says_so(tmp_path, suffix, library):
    whole = library.compress(text().encode())
    with pytest.raises(SystemExit, match="cut short"):
        read(tmp_path, whole[:-20], f"log.{suffix}")
    with pytest.raises(SystemExit, match="Cannot read"):
        read(tmp_path, whole[:12] + bytes(30) + whole[42:], f"log.{suffix}")
