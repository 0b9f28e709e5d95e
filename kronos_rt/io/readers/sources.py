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
from typing import IO, Any

import pyarrow as pa

from kronos_rt.errors import DataError, OptionError
from kronos_rt.io.files import user_path
from kronos_rt.io.readers.documents import read_json, read_workbook
from kronos_rt.io.readers.frames import from_arrow
from kronos_rt.io.readers.names import format_names
from kronos_rt.io.readers.sheet import ReadOptions, Sheet
from kronos_rt.io.readers.text import Opener, open_text, read_delimited

_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_READ_ERRORS = (OSError, EOFError, pa.ArrowException, zipfile.BadZipFile, lzma.LZMAError, zlib.error, csv.Error)
# JSON starts with an object, or with an array of arrays, objects or epochs. A header such as [Date] doesn't match.
_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*([\[{]|\d{9}))')


def is_file(source: Any) -> bool:
    """Return whether `source` is a path or an open file."""
    return isinstance(source, str | os.PathLike) or hasattr(source, "read")


def read_file(source: str | os.PathLike[str] | IO[Any], options: ReadOptions) -> Sheet:
    """Return the path or open file `source` as a sheet, read as `options` direct.

    Raises:
        DataError: if the file is missing or damaged, is in another encoding, or holds no table of bars.
        OptionError: if the encoding is unknown.
    """
    try:
        encoding = codecs.lookup(options.encoding).name
    except (LookupError, TypeError):
        raise OptionError(f"unknown encoding {options.encoding!r}") from None
    try:
        opener, suffix = _open(source, encoding)
        return _read(opener, suffix, replace(options, encoding=encoding))
    except UnicodeError:
        raise DataError(f"it is not {encoding} text: set `encoding`, such as gbk, cp1252 or utf-16") from None
    except RecursionError:
        raise DataError("it is nested too deeply to be bars") from None
    except _READ_ERRORS as error:
        raise DataError(getattr(error, "strerror", None) or f"it can't be read: {str(error)[:200]}") from None


def _open(source: Any, encoding: str) -> tuple[Opener, str]:
    """Return a function that opens the decompressed bytes, as often as needed, and their extension."""
    if isinstance(source, str | os.PathLike):
        path = user_path(source)
        if path.is_file():
            return _unpack(lambda: pa.OSFile(str(path)), path.name)
        name, data = path.name, path.read_bytes()  # A pipe can be read only once.
    else:
        name, data = str(getattr(source, "name", "")), source.read()
    return _unpack_bytes(data.encode(encoding) if isinstance(data, str) else data, name)


def _unpack_bytes(content: bytes, name: str) -> tuple[Opener, str]:
    return _unpack(lambda: pa.BufferReader(content), name)


def _unpack(opener: Opener, name: str) -> tuple[Opener, str]:
    path = Path(name.lower())
    if path.suffix in _CODECS:
        return lambda: pa.CompressedInputStream(opener(), _CODECS[path.suffix]), Path(path.stem).suffix
    if path.suffix == ".xz":
        return _unpack_bytes(lzma.decompress(opener().read()), path.stem)
    if path.suffix != ".zip":
        return opener, path.suffix
    archive = zipfile.ZipFile(opener())
    members = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
    if len(members) != 1:
        raise DataError(f"the archive must hold one file, and holds {format_names(members) or 'none'}")
    return _unpack_bytes(archive.read(members[0]), members[0])


def _read(opener: Opener, suffix: str, options: ReadOptions) -> Sheet:
    if suffix in (".parquet", ".pq"):
        from pyarrow import parquet

        return from_arrow(parquet.ParquetFile(opener()).read())
    if suffix in (".feather", ".arrow", ".ipc"):
        return from_arrow(pa.ipc.open_file(opener()).read_all())
    if suffix in (".xlsx", ".xlsm", ".xls", ".ods"):
        with opener() as data:
            return read_workbook(io.BytesIO(data.read()), options)
    with open_text(opener, options.encoding) as text:
        start = text.read(64)
        # A pipe has no extension, so the first characters count too.
        if suffix in (".json", ".jsonl", ".ndjson") or _JSON_START.match(start):
            return read_json(start + text.read(), options)
    return read_delimited(opener, options)
