"""A file to read rows from: how it is to be read, and its bytes if it is compressed."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TextIO

import pyarrow as pa

from evalpipe.core.errors import UsageError
from evalpipe.data.readers.advice import Advice, ReadError, without_advice

CODECS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2"}
MOST_GROWTH = 100
ALWAYS_ALLOWED = 50_000_000
"""A compressed file may expand to this many bytes, or to `MOST_GROWTH` times its size."""

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


@dataclass(frozen=True)
class FileOptions:
    """The keys of a `dataset` block that say how its files are read."""

    sheet: str | None = None
    encoding: str | None = None
    columns: Sequence[str] | None = None
    header: bool = False
    records: str | None = None


FILE_KEYS = tuple(field.name for field in fields(FileOptions))


@dataclass(frozen=True)
class DataFile:
    """A file as its user knows it, by `path`. Its bytes are at `content`."""

    path: Path
    content: Path
    options: FileOptions

    @property
    def suffix(self) -> str:
        return suffix_of(self.path)

    @contextmanager
    def open_text(self) -> Iterator[TextIO]:
        """The file as text, with its line ends as they are."""
        encoding = self.options.encoding
        is_utf8 = (encoding or "utf8").lower().replace("-", "") == "utf8"
        try:
            with self.content.open(
                encoding="utf-8-sig" if is_utf8 else encoding, newline=""
            ) as file:
                yield file
        except UnicodeError:
            raise self.not_text() from None
        except LookupError as error:
            if type(error) is not LookupError:  # a KeyError or an IndexError of the caller's
                raise
            raise UsageError(f'"{encoding}" is not an encoding. Try cp1252 or utf-16.') from None
        except OSError as error:
            raise UsageError(f"{self.path} can't be read: {error.strerror}.") from None

    def not_text(self) -> ReadError:
        name_it = (
            "Or name the encoding that it was saved in, as in {}. Windows also uses gb18030 for "
            "Chinese and shift_jis for Japanese."
        )
        return ReadError(
            f"{self.path} is not {self.options.encoding or 'UTF-8'} text. Save it as UTF-8.",
            Advice(name_it, "encoding", "cp1252", "utf-16"),
        )


def read_text(path: Path) -> str:
    """All of a UTF-8 file, such as a spec or a prompt, with its line ends as they are."""
    with without_advice(), DataFile(path, path, FileOptions()).open_text() as file:
        return file.read()


def suffix_of(path: Path) -> str:
    """The suffix that says what kind of file it is, as .jsonl does in rows.jsonl.gz."""
    return (path.with_suffix("") if path.suffix.lower() in CODECS else path).suffix.lower()


@contextmanager
def opened(path: Path, options: FileOptions) -> Iterator[DataFile]:
    """The file, checked to be one, and expanded into a temporary folder if it is compressed."""
    if path.is_dir():
        raise UsageError(
            f"{path} is a folder. For files of the same columns, give a glob such as "
            f'"{path}/*.jsonl". For files that must be joined, give a function, as in '
            '`loader: "my_data:load"`.'
        )
    try:
        with path.open("rb") as file:
            is_pointer = file.read(len(_LFS_POINTER)) == _LFS_POINTER
    except OSError as error:
        raise UsageError(f"{path} can't be read: {error.strerror}.") from None
    if is_pointer:
        raise UsageError(f"{path} is a Git LFS pointer, and not the data. Run `git lfs pull`.")
    if path.suffix.lower() not in CODECS:
        yield DataFile(path, path, options)
        return
    with tempfile.TemporaryDirectory() as folder:
        content = Path(folder, path.stem)
        _expand(path, content)
        yield DataFile(path, content, options)


def _expand(path: Path, content: Path) -> None:
    codec = CODECS[path.suffix.lower()]
    most = max(ALWAYS_ALLOWED, MOST_GROWTH * path.stat().st_size)
    with pa.input_stream(str(path), codec) as source, content.open("wb") as sink:
        while sink.tell() <= most:
            try:
                piece = source.read(1 << 20)
            except OSError as error:
                raise UsageError(f"{path} is cut short, or is not {codec} data: {error}") from None
            if not sink.write(piece):
                return
    raise UsageError(
        f"{path} expands to more than {most:,} bytes, which is the limit for a file of its size. "
        "If that is as it should be, decompress it first."
    )
