"""Files that people give in place of a text."""

import gzip

import pytest

import gemma3n
from gemma3n.files.json_lines import numbered_lines
from gemma3n.files.reading import read_text


@pytest.mark.parametrize("read", [read_text, lambda path: list(numbered_lines(path))])
@pytest.mark.parametrize(
    ("data", "kind"),
    [
        (b"%PDF-1.4\nall in ASCII\n", "a PDF"),
        (b"%PDF-1.7\n%\xe2\xe3\n", "a PDF"),
        (b"PK\3\4\x14\0\xff", "a zip archive"),
        (gzip.compress(b"text", mtime=0), "gzip"),
    ],
)
def test_the_error_names_what_the_file_is(tmp_path, read, data, kind):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(gemma3n.InvalidArgument, match=kind):
        read(tmp_path / "file")
