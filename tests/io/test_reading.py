"""Containers, frames, options, and what must be refused."""

import io
import logging
import lzma
import zipfile
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from kronos_rt import DataError, OptionError, read_bars
from tests.data.bars import PRICES, assert_read, known_bars

HEADER = "date,open,high,low,close,volume\n"


def read_text(text, **options):
    return read_bars(io.StringIO(text), **options)


def at_times(*times, **options):
    """The timestamps read from rows with these times."""
    text = HEADER + "".join(f'"{time}",{i}.5,9.5,0.5,2.5,10\n' for i, time in enumerate(times, 1))
    return [time.isoformat() for time in read_text(text, **options)["timestamp"]]


def compress(codec):
    def write(bars, path):
        with pa.output_stream(path, compression=codec) as file:
            file.write(bars.to_csv(index=False).encode())

    return write


WRITERS = {
    "csv": lambda bars, path: bars.to_csv(path),
    "TSV": lambda bars, path: bars.to_csv(path, sep="\t", index=False),
    "csv.gz": compress("gzip"),
    "csv.bz2": compress("bz2"),
    "csv.zst": compress("zstd"),
    "csv.lz4": compress("lz4"),
    "csv.xz": lambda bars, path: path.write_bytes(lzma.compress(bars.to_csv(index=False).encode())),
    "csv.zip": lambda bars, path: bars.to_csv(path, index=False),
    "parquet": lambda bars, path: bars.set_index("timestamp").rename_axis(None).to_parquet(path),
    "feather": lambda bars, path: bars.to_feather(path),
    "xlsx": lambda bars, path: bars.to_excel(path, index=False, startrow=2, startcol=1),
    "jsonl": lambda bars, path: bars.to_json(path, orient="records", lines=True, date_format="iso"),
    "json.gz": lambda bars, path: bars.to_json(path, orient="records", date_format="iso"),
} | {
    f"{orient}.json": lambda bars, path, orient=orient: bars.set_index("timestamp").to_json(
        path, orient=orient, date_format="iso"
    )
    for orient in ("columns", "index", "split", "table")
}


@pytest.mark.parametrize("extension", WRITERS)
def test_containers(extension, tmp_path):
    bars = known_bars(freq="95min")
    WRITERS[extension](bars, tmp_path / f"bars.{extension}")
    assert_read(read_bars(tmp_path / f"bars.{extension}"), bars, amount=True)


@pytest.mark.parametrize("extension", WRITERS)
def test_a_file_cut_short_is_an_error_that_names_it(extension, tmp_path):
    path = tmp_path / f"bars.{extension}"
    WRITERS[extension](known_bars(freq="95min"), path)
    path.write_bytes(path.read_bytes()[:-25])
    with pytest.raises(DataError, match=r"bars\."):
        read_bars(path)


FRAMES = {
    "index": lambda bars: bars.set_index("timestamp"),
    "unnamed index": lambda bars: bars.set_index("timestamp").rename_axis(None),
    "index and column": lambda bars: bars.set_index("timestamp", drop=False),
    "periods": lambda bars: bars.set_index("timestamp").to_period("D"),
    "dates": lambda bars: bars.assign(timestamp=bars["timestamp"].dt.date),
    "seconds": lambda bars: bars.astype({"timestamp": "M8[s]"}),
    "unknown time name": lambda bars: bars.rename(columns={"timestamp": "when"}),
    "text": lambda bars: bars.astype(str),
    "objects": lambda bars: bars.astype(object),
    "decimals": lambda bars: bars.assign(close=[Decimal(str(close)) for close in bars["close"]]),
    "nullable": lambda bars: bars.convert_dtypes(),
    "arrow types": lambda bars: bars.convert_dtypes(dtype_backend="pyarrow"),
    "shuffled": lambda bars: bars.sample(frac=1, random_state=0),
    "dict": lambda bars: bars.to_dict("list"),
    "arrow": pa.Table.from_pandas,
    "record batch": pa.RecordBatch.from_pandas,
    "polars": pl.from_pandas,
    "lazy polars": lambda bars: pl.from_pandas(bars).with_columns(pl.col("timestamp").dt.date()).lazy(),
    "polars categories": lambda bars: pl.from_pandas(bars).with_columns(ticker=pl.lit("A").cast(pl.Categorical)),
}


@pytest.mark.parametrize("kind", FRAMES)
def test_frames(kind):
    assert_read(read_bars(FRAMES[kind](known_bars())), known_bars(), amount=True)


@pytest.mark.parametrize("zone", ["Asia/Tokyo", "dateutil/Europe/London", "+05:30", "UTC"])
def test_a_frame_keeps_its_zone(zone):
    bars = known_bars(200)
    bars["timestamp"] = bars["timestamp"].dt.tz_localize(zone)
    assert_read(read_bars(bars), bars, amount=True)


def test_the_result_shares_no_memory_with_the_input():
    bars = known_bars().astype({"timestamp": "M8[ns]"})
    read = read_bars(bars)
    read.loc[0, ["timestamp", "close"]] = [pd.Timestamp("2000-01-01"), -1.0]
    pd.testing.assert_frame_equal(bars, known_bars().astype({"timestamp": "M8[ns]"}))


def test_many_symbols_in_every_shape(tmp_path):
    frames = {"ZZ": known_bars(seed=1), "000001": known_bars(30, seed=2, start="2024-01-20")}
    long = pd.concat([bars.assign(symbol=name) for name, bars in frames.items()]).sort_values(
        "timestamp", kind="stable"
    )
    wide = pd.concat({name: bars.set_index("timestamp") for name, bars in frames.items()}, axis=1, sort=True)
    long.to_csv(tmp_path / "long.csv", index=False)
    wide.to_csv(tmp_path / "by_symbol.csv")
    wide.swaplevel(axis=1).to_csv(tmp_path / "by_price.csv")
    wide.to_parquet(tmp_path / "wide.parquet")
    wide.to_excel(tmp_path / "by_symbol.xlsx")
    wide.swaplevel(axis=1).sort_index(axis=1, ascending=False).to_excel(tmp_path / "by_price.xlsx")
    shapes = [long, long.set_index(["timestamp", "symbol"]), long.astype({"symbol": "category"}), pl.from_pandas(long)]
    for source in [*shapes, wide, wide.swaplevel(axis=1), wide.reset_index(), *tmp_path.iterdir()]:
        read = read_bars(source)
        assert read["symbol"].unique().tolist() == list(frames)
        for name, bars in frames.items():
            assert_read(read[read["symbol"] == name], bars, amount=True)


def test_symbols_that_differ_only_in_padding_or_width_are_one():
    read = read_bars(known_bars(4).assign(symbol=["B", "A ", "\uff21", " B"]))
    assert read["symbol"].tolist() == ["B", "B", "A", "A"]


def test_rows_without_prices_are_counted_in_one_line_and_duplicates_collapse(caplog):
    rows = "2024-01-02,1,2,1,2,5\n2024-01-03,null,null,null,null,null\n\n2024-01-04,,,,2,0\n" + HEADER
    with caplog.at_level(logging.WARNING):
        read = read_text(HEADER + rows + "2024-01-05,1,3,1,2,\n2024-01-05,1,3,1,2,\n")
    assert read["high"].tolist() == [2, 3]
    assert caplog.messages == ["dropped 3 rows without prices"]


GOOD = "".join(f"2023-{month:02}-{day:02},1.5,2.5,1.5,2.5,10\n" for month in range(1, 13) for day in range(1, 26))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("2024-01-02,1.5,2.5,1.5,inf,10", "line 304, column 'close': the value is infinite"),
        ("2024-01-02,1.5,2.5,1.5,2.5,1e999", "line 304, column 'volume': the value is infinite"),
        ("2024-01-02,1.5,2.5,1.5,2.5x,10", "line 304, column 'close': '2.5x' is not a number"),
        ('2024-01-02,1.5,2.5,1.5,"2,5",10', "line 304, column 'close': '2,5' is not a number"),
        ("2024-01-02,1.5,2.5,1.5,2.5%,10", "line 304, column 'close'"),
        ("2024-02-30,1.5,2.5,1.5,2.5,10", "line 304, column 'date': '2024-02-30' is not a date"),
        ("2024-01-02 25:00,1.5,2.5,1.5,2.5,10", "line 304, column 'date': '25:00' is not a time"),
        (",1.5,2.5,1.5,2.5,10", "line 304, column 'date'"),
        ("2024-01-02,1,500.5,2.5,1.5,2.5,10", "line 304 has 7 cells"),
        ("2024-01-02;1.5;2.5;1.5;2.5;10", "line 304 has 1 cell,"),
        ('"2024-01-02,1.5,2.5,1.5,2.5,10', "line 304"),
        ("2024-01-02,1.5,2.5,1.5,2", "line 304 has 5 cells"),
        ("2023-01-01,1.5,2.5,1.5,2.4,10", "line 3 and line 304 are different bars at 2023-01-01"),
    ],
)
def test_a_bad_row_is_named_by_its_line(row, message):
    with pytest.raises(DataError, match=message):
        read_text("A title\n" + HEADER + GOOD + "\n" + row + "\n2024-03-01,1.5,2.5,1.5,2.5,10\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        (HEADER, "no bars"),
        (HEADER + "2024-01-02,,,,,\n", "no bars"),
        ("<html><body>Too many requests</body></html>", "no table"),
        ("date,open,high,low,Adj Close\n2024-01-02,1,2,1,2\n", "no close column"),
        ("date,open,high,low,pre_close,vwap\n2024-01-02,1,2,1,2,2\n", "no close column"),
        ("date,close\n2024-01-02,1\n", "no table"),
        ("open,high,low,close\n1,2,1,2\n", "timestamp column"),
        ("time,open,high,low,close\n1,1,2,1,2\n2,1,2,1,2\n", "not a date or an epoch"),
        ("time,open,high,low,close\n1700000000,1,2,1,2\n0,1,2,1,2\n", "line 3.*not an epoch like the others"),
        ("2024-01-02,1.5,2.5,1.5,9000\n2024-01-03,1.6,2.4,1.4,9100\n", "not candles"),
        ("time,open,high,low,close\n09:30,1,2,1,2\n", "not a date"),
        ("date,open,high,low,close,Close\n2024-01-02,1,2,1,2,1\n", "could both be the close"),
        ("date,open,low,high,close\n2024-01-02,1,2,1,2\n", "'high' is below 'low'"),
        ("date,w,x,y,z\n2024-01-02,1,2,1,2\n", "no open or high or low or close column"),
        ("2024-01-02,1,2,3,4,5\n2024-01-03,4,1,2,3,5\n2024-01-04,3,4,1,2,5\n2024-01-05,2,3,4,1,5\n", "not candles"),
        ("date,open,high,low,close\n2024-01-02,1,000,2,000,1,000,2,000\n", "line 2 has 9 cells"),
        ("date,who,open,high,low,close\n2024-01-02,A,1,2,1,2\n2024-01-02,B,1,3,1,2\n", "holds the symbol"),
        ('{"a": [1, 2', "not valid JSON"),
        ('{"Note": "Rate limit"}', "no arrays or records"),
    ],
)
def test_what_is_not_bars_is_refused(text, message):
    with pytest.raises(DataError, match=message):
        read_text(text)


@pytest.mark.parametrize(
    ("cell", "value"),
    [("1,23,456.5", 123456.5), ("(1,200.5)", -1200.5), ("-$3.5", -3.5), ("\u22123.5", -3.5), ("1.5E-5", 1.5e-5),
     ("65.59K", 65590), ("1.1 M", 1.1e6), ("2.5B", 2.5e9), ("3.2万", 32000), ("USD 4.5", 4.5), (".5", 0.5),
     ("\uff11\uff12\uff0e\uff15", 12.5), ("1,200원", 1200), ("\uffe53", 3)],
)  # fmt: skip
def test_numbers(cell, value):
    assert read_text(f'{HEADER}2024-01-02,"{cell}",9.5,1.5,2.5,"1,000"\n')["open"][0] == value


def test_an_ambiguous_decimal_mark_needs_the_option():
    for mark in ".,":
        text = "date;open;high;low;close\n2024-01-02;1.234;1.300;1.200;1.250\n".replace(".", mark)
        with pytest.raises(DataError, match="`decimal`"):
            read_text(text)
        assert read_text(text, decimal=mark)["open"][0] == 1.234
        assert read_text(text, decimal=".,".replace(mark, ""))["open"][0] == 1234


def test_any_cell_can_show_the_decimal_mark():
    assert (
        read_text('Date,Price,Open,High,Low,Change %\n2024-01-02,"7,100","7,000","7,200","6,900",0.5%')["low"][0]
        == 6900
    )
    late = (
        "".join(f"{1700000000 + i};1.234;1.300;1.200;1.250\n" for i in range(3000))
        + "1800000000;1.234;1.300;999,5;1.250"
    )
    assert read_text("time;open;high;low;close\n" + late)["open"][0] == 1234


def test_day_or_month_first_is_decided_by_the_whole_column():
    assert at_times("01/02/2024", "13/02/2024")[0] == "2024-02-01T00:00:00"
    assert at_times("01/02/2024", "01/13/2024")[0] == "2024-01-02T00:00:00"
    assert at_times("24/01/30", "24/01/31", "24/02/01")[0] == "2024-01-30T00:00:00"
    assert at_times("01/02/2024", "01/03/2024", dayfirst=True)[1] == "2024-03-01T00:00:00"
    assert at_times("01/02/2024", "01/03/2024", dayfirst=False)[1] == "2024-01-03T00:00:00"
    with pytest.raises(DataError, match=r"line 2.*`dayfirst`"):
        at_times("01/02/2024", "01/03/2024")
    with pytest.raises(DataError, match=r"line 3.*not a date in d/m/y order"):
        at_times("13/02/2024", "02/14/2024", "15/02/2024")


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("45293.5", "2024-01-02T12:00:00"),
        ("45293", "2024-01-02T00:00:00"),
        ("45293.3958333333", "2024-01-02T09:30:00"),
        ("12/31/65", "1965-12-31T00:00:00"),
        ("202401020930", "2024-01-02T09:30:00"),
        ("1704187800.25", "2024-01-02T09:30:00.250000+00:00"),
        ("-252322200", "1962-01-02T14:30:00+00:00"),
        ("Jan 2024", "2024-01-01T00:00:00"),
        ("Tuesday, January 2nd, 2024 12:05 AM", "2024-01-02T00:05:00"),
        ("Tue Jan 02 2024 09:30:00 GMT+0100 (Central European Time)", "2024-01-02T09:30:00+01:00"),
        ("20240102 09:30:00 US/Eastern", "2024-01-02T09:30:00-05:00"),
        ("20240102T093000Z", "2024-01-02T09:30:00+00:00"),
        ("2024-01-02 09:30:00 EST", "2024-01-02T09:30:00-05:00"),
        ("2024-01-02 09:30:00+05:45", "2024-01-02T09:30:00+05:45"),
        ("2024/1/2 下午 01:30", "2024-01-02T13:30:00"),
        ("2024-01-01 24:00", "2024-01-02T00:00:00"),
    ],
)
def test_timestamps(written, meant):
    assert at_times(written) == [meant]


def test_a_stray_quote_in_an_unused_column_swallows_no_rows():
    rows = GOOD.replace("\n", ",ok\n").replace("2023-11-01,1.5,2.5,1.5,2.5,10,", '2023-11-01,1.5,2.5,1.5,2.5,10,"')
    assert len(read_text("date,open,high,low,close,volume,remark\n" + rows)) == 300


def test_epochs_may_change_unit_midway():
    assert at_times(1735686000000, 1735689600000000) == ["2024-12-31T23:00:00+00:00", "2025-01-01T00:00:00+00:00"]


NIGHT = [
    f"2024-11-03T0{time}"
    for time in ("0:30:00-04:00", "1:00:00-04:00", "1:30:00-04:00", "1:00:00-05:00", "2:00:00-05:00")
]


def test_both_bars_of_a_repeated_hour_are_kept():
    naive = [time[:19] for time in NIGHT]
    assert at_times(*NIGHT) == NIGHT
    assert at_times(*naive, timezone="America/New_York") == NIGHT
    assert at_times(*naive[::-1], timezone="America/New_York") == NIGHT
    with pytest.raises(DataError, match="`timezone`"):
        at_times(*naive)


def test_timezone_converts():
    assert at_times("2024-07-01T13:30Z", timezone="America/New_York") == ["2024-07-01T09:30:00-04:00"]
    assert at_times("2024-07-01 13:30", timezone="Asia/Tokyo", source_timezone="UTC") == ["2024-07-01T22:30:00+09:00"]
    assert at_times("2024-07-01 13:30", timezone="Asia/Tokyo") == ["2024-07-01T13:30:00+09:00"]
    mixed = ["2024-07-01T10:00+09:00", "2024-07-01T10:00+01:00", "2024-07-01T10:00-04:00"]
    assert at_times(*mixed, timezone="UTC")[0] == "2024-07-01T01:00:00+00:00"
    with pytest.raises(DataError, match="`timezone`"):
        at_times(*mixed)
    with pytest.raises(DataError, match=r"line 2.*skip this time"):
        at_times("2024-03-10 02:30", timezone="America/New_York")
    with pytest.raises(OptionError, match="Mars/Olympus"):
        at_times("2024-03-10", timezone="Mars/Olympus")


def test_columns_by_hand():
    bars = known_bars()
    text = bars.set_axis(["when", "a", "b", "c", "d", "e", "value"], axis=1).to_csv(index=False)
    names = dict(zip([*PRICES, "volume"], "abcde", strict=True))
    assert_read(read_text(text, columns=names), bars, amount=True)
    assert_read(read_text(text, columns={name: role for role, name in names.items()} | {"amount": None}), bars)
    headless = bars[["close", "open", "timestamp", "low", "high"]].to_csv(index=False, header=False)
    positions = {"close": 0, "open": 1, "timestamp": 2, "low": 3, "high": 4}
    assert_read(read_text(headless, columns=positions), bars, volume=False)
    with pytest.raises(DataError, match="'Final'"):
        read_bars(bars, columns={"close": "Final"})
    with pytest.raises(OptionError, match="no role 'finish'"):
        read_bars(bars, columns={"finish": "end"})


@pytest.mark.parametrize("encoding", ["gbk", "utf-16"])
def test_text_is_utf8_unless_told(encoding, tmp_path):
    bars = known_bars()
    bars.set_axis(["日期", "开盘", "最高", "最低", "收盘", "成交量", "成交额"], axis=1).to_csv(
        tmp_path / "a.csv", encoding=encoding
    )
    with pytest.raises(DataError, match="`encoding`"):
        read_bars(tmp_path / "a.csv")
    assert_read(read_bars(tmp_path / "a.csv", encoding=encoding), bars, amount=True)


def test_a_choice_of_tables_is_not_made_silently(tmp_path):
    with pd.ExcelWriter(tmp_path / "two.xlsx") as book, zipfile.ZipFile(tmp_path / "two.zip", "w") as archive:
        pd.DataFrame({"about": ["prices"]}).to_excel(book, sheet_name="Notes")
        for seed in (0, 1):
            known_bars(seed=seed).to_excel(book, sheet_name=f"S{seed}")
            archive.writestr(f"{seed}.csv", known_bars(seed=seed).to_csv())
    with pytest.raises(DataError, match=r"`sheet`.*'S0', 'S1'"):
        read_bars(tmp_path / "two.xlsx")
    assert_read(read_bars(tmp_path / "two.xlsx", sheet="S1"), known_bars(seed=1), amount=True)
    with pytest.raises(DataError, match="one file"):
        read_bars(tmp_path / "two.zip")


def test_an_unknown_option_is_named():
    with pytest.raises(OptionError, match=r"unknown option `time_zone`: did you mean `timezone`\?"):
        read_bars(known_bars(), time_zone="UTC")


def test_what_is_no_file_or_frame(tmp_path):
    for source, message in (
        (tmp_path / "absent.csv", r"absent\.csv: No such file"),
        (tmp_path, "directory"),
        (np.ones((9, 6)), "ndarray"),
    ):
        with pytest.raises(DataError, match=message):
            read_bars(source)
