"""Opens an input file or pipe, so that its bytes or lines can be read repeatedly."""

import codecs
import gzip
import io
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import webencodings

from skerry.errors import make_field_error
from skerry.models.disk import report_full_disk

_GZIP_MAGIC = b"\x1f\x8b"


@contextmanager
def open_input_file(name: str, encoding: str) -> Iterator[InputFile]:
    """Open the file `name`, or standard input for `-`. A pipe is first copied to a temporary file."""
    path = Path(name)
    if name != "-" and path.is_file():
        yield InputFile(name, path, encoding)
        return
    if name != "-" and (path.is_dir() or not path.exists()):
        raise make_field_error("input", f"{name} is not a file")
    with tempfile.TemporaryDirectory() as directory:
        copy_path = Path(directory, "input")
        with (
            report_full_disk(copy_path, "A piped input is copied there: pass a file, or set TMPDIR to another disk"),
            nullcontext(sys.stdin.buffer) if name == "-" else path.open("rb") as pipe,
            copy_path.open("wb") as file,
        ):
            shutil.copyfileobj(pipe, file)
        yield InputFile("standard input" if name == "-" else name, copy_path, encoding)


class InputFile:
    def __init__(self, name: str, path: Path, encoding: str) -> None:
        self.name, self._path, self._mtime_ns = name, path, path.stat().st_mtime_ns
        self.suffix = Path(name.lower().removesuffix(".gz")).suffix
        with path.open("rb") as file:
            self._is_gzip = file.read(2) == _GZIP_MAGIC
        with self.open_binary() as file:
            self.first_bytes = file.read(8)
        try:
            requested = webencodings.Encoding(encoding, codecs.lookup(encoding))
            "".encode(encoding)  # Rejects a non-text codec, such as hex.
        except LookupError:
            raise make_field_error("encoding", f"{encoding!r} is not a text encoding that Python supports") from None
        # A byte-order mark overrides `encoding`, unless that is UTF-32, whose mark starts with UTF-16's.
        bom_bytes = b"" if requested.codec_info.name.startswith("utf-32") else self.first_bytes[:3]
        self._codec = webencodings.iter_decode([bom_bytes], requested)[1].codec_info.name

    @contextmanager
    def open_binary(self) -> Iterator[gzip.GzipFile | io.BufferedReader]:
        try:
            with gzip.open(self._path) if self._is_gzip else self._path.open("rb") as file:
                yield file
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise make_field_error("input", f"{self.name} is a corrupt or truncated gzip file: {error}") from None

    def read_lines(self) -> Iterator[str]:
        """Yield the decoded lines, with universal newlines."""
        advice = f"{self.name} is not {self._codec} text: save it as UTF-8, or name its encoding, as in --encoding"
        with self.open_binary() as file:
            try:
                for line in io.TextIOWrapper(file, self._codec):
                    if "\0" in line:
                        raise make_field_error("input", f"{advice} utf-16-le (it contains NUL characters)")
                    yield line.removeprefix("\ufeff")  # Concatenated files each have a byte-order mark.
            except UnicodeError:
                raise make_field_error("input", f"{advice} cp1252") from None

    def check_unchanged(self) -> None:
        if self._path.stat().st_mtime_ns != self._mtime_ns:
            raise make_field_error("input", f"{self.name} changed while it was being read")
