"""Exports as vendors write them: real ones, and known bars in other vendors' layouts."""

import json

import pandas as pd
import pytest

from kronos_rt import read_bars
from tests.data.bars import assert_read, known_bars


def test_real_exports_match_their_right_readings(test_data):
    expected = json.loads((test_data / "formats" / "expected.json").read_text(encoding="utf-8"))
    assert len(expected) >= 16
    for name, right in expected.items():
        bars = read_bars(test_data / "formats" / name)
        assert len(bars) == right["valid_bars"], name
        for symbol, ends in (right.get("symbols") or {None: right}).items():
            rows = bars if symbol is None else bars[bars["symbol"] == symbol]
            for row, end in ((rows.iloc[0], ends["oldest"]), (rows.iloc[-1], ends["newest"])):
                assert {key: row.get(key) for key in end} | {"timestamp": row["timestamp"].isoformat()} == end, name


# Each entry has the lines above the bars, the format of a bar's line, and the traits that `written` and `check` look
# for. In a format, t is the time, and s, ms, us and ns are its epochs.
TEXT = {
    "nasdaq": ("Date,Close/Last,Volume,Open,High,Low", "{t:%m/%d/%Y},${c},{v},${o},${h},${l}", "newest"),
    "stooq": (
        "<TICKER>,<PER>,<DATE>,<TIME>,<OPEN>,<HIGH>,<LOW>,<CLOSE>,<VOL>,<OPENINT>",
        "AAPL.US,60,{t:%Y%m%d},{t:%H%M%S},{o},{h},{l},{c},{v},0",
        "hourly symbol",
    ),
    "finam": (
        "<DATE>;<TIME>;<OPEN>;<HIGH>;<LOW>;<CLOSE>;<VOL>",
        "{t:%d/%m/%y};{t:%H:%M};{o};{h};{l};{c};{v}",
        "hourly",
    ),
    "metastock": (
        "<TICKER>,<DTYYYYMMDD>,<OPEN>,<HIGH>,<LOW>,<CLOSE>",
        "AAPL.US,{t:%Y%m%d},{o},{h},{l},{c}",
        "symbol no_volume",
    ),
    "tushare": (
        ",ts_code,trade_date,open,high,low,close,pre_close,change,pct_chg,vol,amount",
        "7,AAPL.US,{t:%Y%m%d},{o},{h},{l},{c},{o},0.1,0.2,{v},{a}",
        "newest symbol amount",
    ),
    "baostock_minutes": (
        "date,time,code,open,high,low,close,volume,amount,adjustflag",
        "{t:%Y-%m-%d},{t:%Y%m%d%H%M%S}000,AAPL.US,{o},{h},{l},{c},{v},{a},3",
        "hourly symbol amount",
    ),
    "tongdaxin": (
        "600000 浦发银行 60分钟线 前复权\n"
        "      日期\t    时间\t    开盘\t    最高\t    最低\t    收盘\t    成交量\t    成交额",
        "{t:%Y/%m/%d}\t{t:%H%M}\t{o}\t{h}\t{l}\t{c}\t{v}\t{a}",
        "hourly amount footer",
    ),
    "wind": (
        "代码,名称,日期,开盘价(元),最高价(元),最低价(元),收盘价(元),成交量(股),成交额(元),换手率(%)",
        "AAPL.US,苹果,{t.year}年{t.month}月{t.day}日,{o},{h},{l},{c},{v},{a},0.3",
        "symbol amount",
    ),
    "wind_database": (
        "S_INFO_WINDCODE,TRADE_DT,S_DQ_OPEN,S_DQ_HIGH,S_DQ_LOW,S_DQ_CLOSE,S_DQ_VOLUME,S_DQ_AMOUNT",
        "AAPL.US,{t:%Y%m%d},{o},{h},{l},{c},{v},{a}",
        "symbol amount",
    ),
    "nse_bhavcopy": (
        "TradDt,BizDt,ISIN,TckrSymb,OpnPric,HghPric,LwPric,ClsPric,LastPric,TtlTradgVol,TtlTrfVal",
        "{t:%F},{t:%F},US0378331005,AAPL.US,{o},{h},{l},{c},{o},{v},{a}",
        "symbol amount",
    ),
    "turnover_rate": ("date,open,high,low,close,volume,turnover", "{t:%F},{o},{h},{l},{c},{v},{rate}", ""),
    "bybit": (
        "startTime,openPrice,highPrice,lowPrice,closePrice,volume,turnover",
        "{ms},{o},{h},{l},{c},{v},{a}",
        "utc amount",
    ),
    "huobi": ("id,open,close,low,high,amount,vol,count", "{s},{o},{c},{l},{h},{v},{a},12", "utc amount newest"),
    "moex": ("open;close;high;low;value;volume;begin;end", "{o};{c};{h};{l};{a};{v};{t};{t:%F} 23:59:59", "amount"),
    "swapped_units": (
        "https://example.com\nunix,date,symbol,open,high,low,close,Volume USD,Volume BTC",
        "{s},{t},AAPL.US,{o},{h},{l},{c},{a},{v}",
        "utc symbol amount newest",
    ),
    "nse": (
        '"Date ","series ","OPEN ","HIGH ","LOW ","PREV. CLOSE ","ltp ","close ","vwap ","52W H ","VOLUME ","VALUE "',
        '"{t:%d-%b-%Y}","EQ","{o:,}","{h:,}","{l:,}","1.5","{h:,}","{c:,}","{l:,}","9,999.00","{v:,}","{a:,}"',
        "newest amount",
    ),
    "wsj": ("Date, Open, High, Low, Close, Volume", "{t:%m/%d/%y}, {o}, {h}, {l}, {c}, {v}", "newest"),
    "yahoo_page": (
        "Date\tOpen\tHigh\tLow\tClose*\tAdj Close**\tVolume",
        "{t:%b} {t.day}, {t.year}\t{o:,}\t{h:,}\t{l:,}\t{c:,}\t{l:,}\t{v:,}",
        "newest",
    ),
    "barchart": (
        "Time,Open,High,Low,Last,Change,%Chg,Volume",
        '"{t:%m/%d/%Y %H:%M}",{o},{h},{l},{c},1.5,+0.3%,{v}',
        "hourly newest footer",
    ),
    "tradestation": (
        '"Date","Time","Open","High","Low","Close","Up","Down"',
        "{t:%m/%d/%Y},{t:%I:%M %p},{o},{h},{l},{c},5,7",
        "hourly no_volume",
    ),
    "sierra": (
        "Date, Time, Open, High, Low, Last, Volume, NumberOfTrades, BidVolume, AskVolume",
        "{t.year}/{t.month}/{t.day}, {t:%T}.0, {o}, {h}, {l}, {c}, {v}, 3, 4, 5",
        "hourly",
    ),
    "ib": ("date,open,high,low,close,volume,average,barCount", "{t:%Y%m%d  %T},{o},{h},{l},{c},{v},{l},9", "hourly"),
    "quantmod": (
        '"Index","AAPL.Open","AAPL.High","AAPL.Low","AAPL.Close","AAPL.Volume","AAPL.Adjusted"',
        "{t:%F},{o},{h},{l},{c},{v},{l}",
        "",
    ),
    "r_row_names": ('"open","high","low","close","volume"', '"{t:%F}",{o},{h},{l},{c},{v}', ""),
    "fxcm": (
        "DateTime,BidOpen,BidHigh,BidLow,BidClose,AskOpen,AskHigh,AskLow,AskClose",
        "{t:%m/%d/%Y %T}.000,{o},{h},{l},{c},9,9,9,9",
        "hourly no_volume",
    ),
    "tiingo": (
        "date,close,high,low,open,volume,adjClose,adjHigh,adjLow,adjOpen,adjVolume",
        "{t:%FT%T}.000Z,{c},{h},{l},{o},{v},9,9,9,9,9",
        "utc",
    ),
    "databento": (
        "ts_event,rtype,publisher_id,instrument_id,open,high,low,close,volume,symbol",
        "{t:%FT%T}.000000000Z,34,1,77,{o},{h},{l},{c},{v},AAPL.US",
        "utc symbol hourly",
    ),
    "polygon_flat": (
        "ticker,volume,open,close,high,low,window_start,transactions",
        "AAPL.US,{v},{o},{c},{h},{l},{ns},3",
        "utc symbol",
    ),
    "coinmarketcap": (
        "timeOpen;timeClose;timeHigh;timeLow;name;open;high;low;close;volume;marketCap;timestamp",
        '"{t:%FT%T}.000Z";"{t:%F}T23:59:59.999Z";"";"";"2781";{o};{h};{l};{c};{v};9;"{t:%F}T23:59:59.999Z"',
        "utc newest",
    ),
    "kaggle_bitstamp": (
        "Timestamp,Open,High,Low,Close,Volume_(BTC),Volume_(Currency),Weighted_Price",
        "{s}.0,{o},{h},{l},{c},{v},{a},{l}",
        "utc amount",
    ),
    "tradingview_indicators": (
        "time,open,high,low,close,Volume MA,Volume,RSI",
        "{s},{o},{h},{l},{c},5.5,{v},NaN",
        "utc",
    ),
    "ctrader": ("Date/Time,Open,High,Low,Close,Tick Volume", "{t:%a %d %B %Y %T},{o},{h},{l},{c},{v}", "hourly"),
    "yfinance_by_ticker": (
        "Ticker,AAPL.US,AAPL.US,AAPL.US,AAPL.US,AAPL.US\nPrice,Open,High,Low,Close,Volume\nDate,,,,,",
        "{t:%F},{o},{h},{l},{c},{v}",
        "symbol",
    ),
    "two_languages": (
        "日期,开盘,最高,最低,收盘,成交量\nDate,Open,High,Low,Close,Volume",
        "{t:%F},{o},{h},{l},{c},{v}",
        "",
    ),
    "summary_above": (
        "Symbol,Last update,Open,High,Low,Close\nAAPL,2024-03-01,1.5,2.5,1.5,2.5\n\nDate,Open,High,Low,Close,Volume",
        "{t:%F},{o},{h},{l},{c},{v}",
        "",
    ),
    "excel_hint": ("sep=;\nDate;Open;High;Low;Close;Volume;", "{t:%F};{o};{h};{l};{c};{v};", ""),
    "trailing_delimiter": ("Date,Open,High,Low,Close,Volume", "{t:%F},{o},{h},{l},{c},{v},", ""),
    "spaces": ("Date Open High Low Close Volume", "{t:%F} {o} {h} {l} {c} {v}", ""),
    "turnover_percent": ("date,open,high,low,close,volume,turnover", "{t:%F},{o},{h},{l},{c},{v},0.5%", ""),
    "pandas_positions": (",0,1,2,3,4,5", "7,{ms},{o},{h},{l},{c},{v}", "utc"),
    "histdata": (None, "{t:%Y%m%d %H%M%S};{o};{h};{l};{c};{v}", "hourly"),
    "kibot": (None, "{t:%m/%d/%Y},{t:%H:%M},{o},{h},{l},{c},{v}", "hourly"),
    "forexite": (None, "AAPL.US,{t:%Y%m%d},{t:%H%M%S},{o},{h},{l},{c},{v}", "hourly symbol"),
    "daily_with_zero_time": (None, "{t:%Y%m%d},000000,{o},{h},{l},{c},{v}", ""),
    "kraken": (None, "{s},{o},{h},{l},{c},{v},17", "utc"),
    "binance_microseconds": (None, "{us},{o},{h},{l},{c},{v},{us},{a},12,1.5,2.5,0", "utc amount"),
    "yahoo_without_header": (None, "{t:%F},{o},{h},{l},{c},{c},{v}", ""),
}

JSON = {
    "coinbase": ("[@]", "[{s},{l},{h},{o},{c},{v}]", "utc newest"),
    "bitfinex": ("[@]", "[{ms},{o},{c},{h},{l},{v}]", "utc newest"),
    "kucoin": ('{"code":"200000","data":[@]}', '["{s}","{o}","{c}","{h}","{l}","{v}","{a}"]', "utc newest amount"),
    "kraken": ('{"error":[],"result":{"XXBTZUSD":[@],"last":1}}', '[{s},"{o}","{h}","{l}","{c}","{l}","{v}",9]', "utc"),
    "okx": ('{"code":"0","data":[@]}', '["{ms}","{o}","{h}","{l}","{c}","{v}","{a}","{a}","1"]', "utc newest amount"),
    "gate": ("[@]", '["{s}","{a}","{c}","{h}","{l}","{o}","{v}","true"]', "utc amount"),
    "zerodha": ('{"data":{"candles":[@]}}', '["{t:%FT%T}+0000",{o},{h},{l},{c},{v}]', "utc"),
    "tushare": (
        '{"data":{"fields":["ts_code","trade_date","open","high","low","close","vol"],"items":[@]}}',
        '["AAPL.US","{t:%Y%m%d}",{o},{h},{l},{c},{v}]',
        "symbol newest",
    ),
    "polygon": (
        '{"ticker":"AAPL","results":[@],"status":"OK"}',
        '{{"T":"AAPL","v":{v},"vw":{l},"o":{o},"c":{c},"h":{h},"l":{l},"t":{ms},"n":3}}',
        "utc",
    ),
    "oanda": (
        '{"instrument":"EUR_USD","candles":[@]}',
        '{{"complete":true,"volume":{v},"time":"{t:%FT%T}.000000000Z","mid":{{"o":"{o}","h":"{h}","l":"{l}","c":"{c}"}}}}',
        "utc",
    ),
    "alpha_vantage": (
        '{"Meta Data":{"1. Information":"Daily Prices"},"Time Series (Daily)":{@}}',
        '"{t:%F}":{{"1. open":"{o}","2. high":"{h}","3. low":"{l}","4. close":"{c}","5. volume":"{v}"}}',
        "newest",
    ),
    "cryptocompare": (
        '{"Data":{"Data":[@]}}',
        '{{"time":{s},"high":{h},"low":{l},"open":{o},"volumefrom":{v},"volumeto":{a},"close":{c}}}',
        "utc amount",
    ),
}


def written(line, traits):
    """Known bars, and each as a line."""
    bars = known_bars(90, freq="h" if "hourly" in traits else "D")
    lines = []
    for t, o, h, low, c, v, a in bars.itertuples(index=False):
        epochs = {unit: t.as_unit("ns").value // 1000**power for power, unit in enumerate(["ns", "us", "ms", "s"])}
        lines.append(line.format(t=t, o=o, h=h, l=low, c=c, v=int(v), a=a, rate=v / 3e7, **epochs))
    if "utc" in traits:
        bars["timestamp"] = bars["timestamp"].dt.tz_localize("UTC")
    return bars, lines[::-1] if "newest" in traits else lines


def check(path, bars, traits):
    read = read_bars(path)
    assert_read(read, bars, volume="no_volume" not in traits, amount="amount" in traits)
    if "symbol" in traits:
        assert set(read["symbol"]) == {"AAPL.US"}


@pytest.mark.parametrize("vendor", TEXT)
def test_text_layouts(vendor, tmp_path):
    header, line, traits = TEXT[vendor]
    bars, lines = written(line, traits)
    if header:
        lines.insert(0, header)
    if "footer" in traits:
        lines.append('"Downloaded from example.com as of 03-01-2024 04:15pm CST"')
    (tmp_path / "bars.csv").write_text("\n".join(lines) + "\n", encoding="utf-8")
    check(tmp_path / "bars.csv", bars, traits)


@pytest.mark.parametrize(
    "name, role", [("調整後終値", "adj_close"), ("AdjustmentClose", "adj_close"), ("PrvsClsgPric", "pre_close")]
)
def test_other_names_for_what_adjusts_a_split(name, role):
    bars = known_bars(20)
    assert read_bars(bars.assign(**{name: bars["close"] / 2}))[role].equals(bars["close"] / 2)


@pytest.mark.parametrize("vendor", JSON)
def test_json_layouts(vendor, tmp_path):
    document, item, traits = JSON[vendor]
    bars, items = written(item, traits)
    (tmp_path / "bars.json").write_text(document.replace("@", ",\n".join(items)), encoding="utf-8")
    check(tmp_path / "bars.json", bars, traits)


def test_json_columns(tmp_path):
    bars = known_bars()
    seconds = [int(time.timestamp()) for time in bars["timestamp"]]
    quote = {name: bars[name].tolist() for name in ("open", "high", "low", "close", "volume")}
    finnhub = {"s": "ok", "t": seconds, **{name[0]: values for name, values in quote.items()}}
    yahoo = {"chart": {"result": [{"meta": {}, "timestamp": seconds, "indicators": {"quote": [quote]}}]}}
    for document in (finnhub, yahoo):
        (tmp_path / "bars.json").write_text(json.dumps(document))
        assert_read(
            read_bars(tmp_path / "bars.json"), bars.assign(timestamp=pd.to_datetime(seconds, unit="s", utc=True))
        )


def test_json_keyed_by_symbol_keeps_every_symbol(tmp_path):
    frames = {"AAPL": known_bars(seed=1), "MSFT": known_bars(seed=2)}
    records = {symbol: json.loads(bars.to_json(orient="records", date_format="iso")) for symbol, bars in frames.items()}
    (tmp_path / "bars.json").write_text(json.dumps({"bars": records, "next_page_token": None}))
    read = read_bars(tmp_path / "bars.json")
    for symbol, bars in frames.items():
        assert_read(read[read["symbol"] == symbol], bars, amount=True)
