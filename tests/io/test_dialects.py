"""Known bars, written in a random dialect, are read back exactly."""

import csv
import io

from hypothesis import given, settings
from hypothesis import strategies as st

from kronos_rt import DataError, read_bars
from tests.data.bars import assert_read, known_bars

NAMES = [
    ["timestamp", "date", "trade_date", "Date Time", "日期"],
    ["open", "Open Price", "开盘", "o"],
    ["high", "High Price", "最高价", "h"],
    ["low", "Low Price", "最低", "l"],
    ["close", "Close/Last", "Last", "收盘", "c"],
    ["volume", "Vol.", "成交量"],
    ["amount", "quote_volume", "turnover", "成交额"],
]
LOOK_ALIKES = ["Adj Close", "pre_close", "vwap", "turnover_rate", "Open Interest", "Change %", "Volume MA", "52W High"]
DATES = ["%Y-%m-%d", "%Y/%m/%d", "%Y%m%d", "%d.%m.%Y", "%m/%d/%Y", "%d/%m/%y", "%d-%b-%Y", "%B %d, %Y", "%d%b%y"]
CLOCKS = [" %H:%M", "T%H:%M:%S", " %H:%M:%S.000", " %I:%M %p", " %H:%M:%S%z"]
EPOCHS = {"s": 10**9, "ms": 10**6, "us": 1000, "ns": 1}


@st.composite
def files(draw):
    form = draw(st.sampled_from(DATES + list(EPOCHS)))
    clock = draw(st.sampled_from(CLOCKS)) if form in DATES and draw(st.booleans()) else ""
    price = draw(st.sampled_from([12.0, 1500.0, 2.5e6]))
    # The dates pass the 12th, and the clocks in New York go back among them.
    bars = known_bars(60, draw(st.integers(0, 99)), start="2024-10-25", freq="7h" if clock else "D", price=price)
    if form in EPOCHS or "%z" in clock:
        bars["timestamp"] = (
            bars["timestamp"].dt.tz_localize("UTC").dt.tz_convert("America/New_York" if clock else "UTC")
        )

    decimal = draw(st.sampled_from(".,"))
    group = draw(st.sampled_from(["", "." if decimal == "," else ",", " ", "\u00a0", "'"]))
    currency = draw(st.sampled_from(["{}", "{}", "${}", "{} €"]))

    def number(value, digits=2):
        return f"{value:,.{digits}f}".translate({ord(","): group, ord("."): decimal})

    rows = [
        [
            str(time.as_unit("ns").value // EPOCHS[form]) if form in EPOCHS else time.strftime(form + clock),
            *(currency.format(number(value)) for value in prices),
            number(volume / 1000, 3) + "K" if price == 12 else number(volume, 0),
            number(amount),
        ]
        for time, *prices, volume, amount in bars.itertuples(index=False)
    ]
    rows = rows[:: draw(st.sampled_from([1, -1]))]
    header = []
    if draw(st.integers(0, 3)):
        style = draw(st.sampled_from([str, str.upper, str.title, " {} ".format, "<{}>".format, "[{}]".format]))
        extras = draw(st.lists(st.sampled_from(LOOK_ALIKES), unique=True, max_size=3))
        names = [draw(st.sampled_from(choices)) for choices in NAMES] + extras
        order = draw(st.permutations(range(len(names))))
        header = [[style(names[i]) for i in order]]
        rows = [[(row + [number(1.25)] * len(extras))[i] for i in order] for row in rows]
    at = draw(st.integers(1, len(rows) - 1))
    rows[at:at] = draw(st.sampled_from([[], [[]], [[""] * len(rows[0])], [["null"] * len(rows[0])], [rows[at]]]))
    title = draw(st.sampled_from([[], [["Prices, as exported"]], [["Export"], ["From", "2024-10-25"], []]]))

    text = io.StringIO()
    quoting = draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    ends = draw(st.sampled_from(["\n", "\r\n"]))
    csv.writer(text, delimiter=draw(st.sampled_from(",;\t|")), quoting=quoting, lineterminator=ends).writerows(
        title + header + rows
    )
    return bars, draw(st.sampled_from(["", "\ufeff"])) + text.getvalue()


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(files())
def test_any_dialect_reads_back(file):
    bars, text = file
    assert_read(read_bars(io.BytesIO(text.encode())), bars, amount=True)


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(files(), st.floats(0, 1), st.integers(0, 30), st.text(',;"\n\t.:-x9\0é', max_size=4))
def test_damage_gives_bars_or_a_data_error(file, where, length, patch):
    bars, text = file
    at = int(where * len(text))
    try:
        read = read_bars(io.BytesIO((text[:at] + patch + text[at + length :]).encode()))
    except DataError as error:
        assert "\n" not in str(error)
    else:
        # Thirty characters touch two rows at most. All the others are whole, not swallowed or shifted.
        assert len(set(bars["high"]) - set(read["high"])) <= 2
