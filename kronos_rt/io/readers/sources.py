"""Files as sheets. The extension chooses the decompression and the format."""

import codecs
import csv
import io
import lzma
import os
import re
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import pyarrow as pa

from kronos_rt.errors import DataError, OptionError
from kronos_rt.io.files import is_system_file, user_path
from kronos_rt.io.readers.columnar import read_feather, read_parquet
from kronos_rt.io.readers.documents import read_json, read_workbook
from kronos_rt.io.readers.frames import from_arrow
from kronos_rt.io.readers.limits import JSON_COST, check_expansion, check_workbook, expansion_limit, read_limited
from kronos_rt.io.readers.names import format_names
from kronos_rt.io.readers.sheet import ReadOptions, Sheet
from kronos_rt.io.readers.text import Opener, open_text, read_delimited

_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_READ_ERRORS = (OSError, EOFError, pa.ArrowException, zipfile.BadZipFile, lzma.LZMAError, zlib.error, csv.Error)
# JSON starts with an object, or with an array of arrays, objects or epochs. A header such as [Date] doesn't match.
_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*([\[{]|\d{9}))')


class _Content(NamedTuple):
    """A file's bytes, its name in lower case, and how many bytes it may still expand to."""

    opener: Opener
    name: Path
    limit: int


def is_file(source: Any) -> bool:
    """Return whether `source` is a path or an open file."""
    return isinstance(source, str | os.PathLike) or hasattr(source, "read")


def read_file(source: str | os.PathLike[str] | IO[Any], options: ReadOptions) -> Sheet:
    """Return the path or open file `source` as a sheet, read as `options` direct.

    Raises:
        DataError: if the file is missing or damaged, is in another encoding or past a limit, or holds no bars.
        OptionError: if the encoding is unknown.
    """
    try:
        encoding = codecs.lookup(options.encoding).name
    except (LookupError, TypeError):
        raise OptionError(f"unknown encoding {options.encoding!r}") from None
    try:
        return _read(_unpack(_open(source, encoding)), replace(options, encoding=encoding))
    except UnicodeError:
        raise DataError(f"it is not {encoding} text: set `encoding`, such as gbk, cp1252 or utf-16") from None
    except MemoryError:
        raise DataError("it does not fit in memory") from None
    except RecursionError:
        raise DataError("it is nested too deeply to be bars") from None
    except _READ_ERRORS as error:
        raise DataError(getattr(error, "strerror", None) or f"it can't be read: {str(error)[:200]}") from None


def _open(source: Any, encoding: str) -> _Content:
    """Return the content of a path or an open file, as it is stored."""
    if isinstance(source, str | os.PathLike):
        path = user_path(source)
        if path.is_dir():  # Windows would only say "Permission denied".
            raise DataError("it is a directory, not a file")
        if path.is_file():
            return _Content(lambda: pa.OSFile(str(path)), Path(path.name.lower()), expansion_limit(path.stat().st_size))
        name, data = path.name, path.read_bytes()  # A pipe can be read only once.
    else:
        name, data = str(getattr(source, "name", "")), source.read()
    if isinstance(data, str):
        data = data.encode(encoding)
    return _Content(lambda: pa.BufferReader(data), Path(name.lower()), expansion_limit(len(data)))


def _unpack(content: _Content) -> _Content:
    """Return `content` decompressed, if it is compressed."""
    opener, name, limit = content
    inner_name = name.stem
    stream: IO[bytes]
    if name.suffix in _CODECS:
        stream = pa.CompressedInputStream(opener(), _CODECS[name.suffix])
    elif name.suffix == ".xz":
        stream = lzma.LZMAFile(opener())  # noqa: SIM115
    elif name.suffix == ".zip":
        archive = zipfile.ZipFile(opener())
        members = [file for file in archive.namelist() if not (file.endswith("/") or is_system_file(Path(file).name))]
        if len(members) != 1:
            raise DataError(f"the archive must hold one file, and holds {format_names(members) or 'none'}")
        check_expansion(archive.getinfo(members[0]).file_size, limit)
        try:
            stream, inner_name = archive.open(members[0]), members[0].lower()
        except RuntimeError:
            raise DataError("the archive has a password or an unusual compression: unpack it first") from None
    else:
        return content
    with stream:
        data = read_limited(stream, limit)
    return _unpack(_Content(lambda: pa.BufferReader(data), Path(inner_name), limit - len(data)))


def _read(content: _Content, options: ReadOptions) -> Sheet:
    opener, suffix, limit = content.opener, content.name.suffix, content.limit
    if suffix in (".parquet", ".pq"):
        return from_arrow(read_parquet(opener(), limit))
    if suffix in (".feather", ".arrow", ".ipc"):
        return from_arrow(read_feather(opener(), limit))
    if suffix in (".xlsx", ".xlsm", ".xls", ".ods"):
        with opener() as file:
            data = io.BytesIO(file.read())
        check_workbook(data, limit)
        data.seek(0)
        return read_workbook(data, options)
    with open_text(opener, options.encoding) as text:
        start = text.read(64)
        # A pipe has no extension, so the first characters count too.
        if suffix in (".json", ".jsonl", ".ndjson") or _JSON_START.match(start):
            document = start + text.read(limit // JSON_COST + 1)
            check_expansion(JSON_COST * len(document), limit)
            return read_json(document, options)
    return read_delimited(opener, options)
