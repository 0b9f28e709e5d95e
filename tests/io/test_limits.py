"""A small file that expands, a long line and a far cell are refused before they take the memory."""

import io
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

from kronos_rt import DataError, read_bars
from kronos_rt.io.readers import limits
from tests.data.bars import assert_read, known_bars

BARS = known_bars(20)
CSV = BARS.to_csv(index=False)


def expanding(path, rows):
    """Write one bar again and again, which compresses to almost nothing."""
    frame = BARS.iloc[np.zeros(rows, int)]
    if path.suffix == ".parquet":
        frame.to_parquet(path, index=False)
    elif path.suffix == ".feather":
        pyarrow.feather.write_feather(pa.Table.from_pandas(frame, preserve_index=False), path, compression="zstd")
    elif ".json" in path.name:
        frame.to_json(path, orient="records", date_format="iso")
    elif path.suffix == ".xlsx":
        frame[:1].to_excel(path, index=False)
        with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as book:
            book.writestr("xl/filler.xml", " " * 100 * rows)
    else:
        frame.to_csv(path, index=False)


@pytest.mark.parametrize("name", ["csv.gz", "csv.bz2", "csv.xz", "csv.zip", "json.gz", "parquet", "feather", "xlsx"])
def test_a_file_that_expands_too_far(name, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "FREE_BYTES", 100_000)
    expanding(path := tmp_path / f"bars.{name}", 100)
    assert len(read_bars(path)) == 1
    expanding(path, 10_000)
    with pytest.raises(DataError, match="expands past the limit"):
        read_bars(path)


def test_real_bars_are_within_the_ratio_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "FREE_BYTES", 0)
    (bars := known_bars(3000)).to_csv(tmp_path / "bars.csv.xz", index=False)
    assert_read(read_bars(tmp_path / "bars.csv.xz"), bars, amount=True)


def test_a_long_string_in_every_row_of_a_parquet_file(tmp_path):
    remarks = pa.DictionaryArray.from_arrays(np.zeros(10_000, np.int32), ["x" * 1_000_000])
    table = pa.Table.from_pandas(BARS.iloc[np.zeros(10_000, int)], preserve_index=False).append_column("name", remarks)
    pyarrow.parquet.write_table(table, tmp_path / "bars.parquet", store_schema=False, compression="zstd")
    with pytest.raises(DataError, match="expands past the limit"):
        read_bars(tmp_path / "bars.parquet")


@pytest.mark.parametrize("copies", [0, 15])
def test_a_long_line(copies):
    text = CSV + CSV.partition("\n")[2] * copies + "1," * 2_000_000 + "\n"
    with pytest.raises(DataError, match=f"line {22 + 20 * copies} is longer than the limit of 1,000,000 characters"):
        read_bars(io.StringIO(text))


def test_a_value_in_a_far_cell_is_refused_and_a_format_is_not(tmp_path):
    BARS.to_excel(path := tmp_path / "bars.xlsx", index=False)
    book = openpyxl.load_workbook(path)
    book.active["XFD6000"].number_format = "0.00"
    book.active["K30"] = "a note nearby"
    book.save(path)
    assert_read(read_bars(path), BARS, amount=True)
    book.active["XFD6000"] = "a note"
    book.save(path)
    with pytest.raises(DataError, match="as far as row 6,000 and column 16,384"):
        read_bars(path)


def write_ods(path, last_cell):
    def row(cells):
        text = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
        return f"<table:table-row>{''.join(map(text.format, cells))}</table:table-row>"

    rows = "".join(row(line.split(",")) for line in CSV.splitlines())
    rows += '<table:table-row table:number-rows-repeated="5978"><table:table-cell/></table:table-row>'
    rows += f'<table:table-row><table:table-cell table:number-columns-repeated="16383"/>{last_cell}</table:table-row>'
    with zipfile.ZipFile(path, "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        book.writestr("content.xml", f'<office:body><table:table table:name="A">{rows}</table:table></office:body>')


def test_a_far_cell_of_an_ods_file(tmp_path):
    write_ods(path := tmp_path / "bars.ods", "<table:table-cell/>")
    assert_read(read_bars(path), BARS, amount=True)
    write_ods(path, '<table:table-cell office:value-type="float" office:value="1"/>')
    with pytest.raises(DataError, match="as far as row 6,000 and column 16,384"):
        read_bars(path)


def test_system_files_in_an_archive_are_ignored(tmp_path):
    with zipfile.ZipFile(tmp_path / "bars.zip", "w") as archive:
        for name in ("data/bars.csv", "data/.DS_Store", "__MACOSX/data/._bars.csv"):
            archive.writestr(name, CSV)
    pd.testing.assert_frame_equal(read_bars(tmp_path / "bars.zip"), read_bars(io.StringIO(CSV)))
