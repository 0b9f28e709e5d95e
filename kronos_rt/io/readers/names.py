"""Matching the names of columns to roles, such as "close" or "volume"."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from kronos_rt.data.series import PRICES
from kronos_rt.errors import DataError, OptionError

# Each role's names, best first, in lower case and without spaces or punctuation. A name must match whole, so
# similar names (vwap, turnover_rate, open_interest, Volume MA) get no role.
_NAMES = {
    "symbol": "symbol ticker tscode code stockcode 股票代码 证券代码 代码 代碼 合约代码 symbolcode "
    "tradingsymbol tckrsymb windcode sinfowindcode sym secid instrument instrumentid orderbookid uniqueid itemid "
    "pair asset stock security ric isin ativo name 股票名称 名称",
    "timestamp": "opentime timeopen timestamp timestamps datetime starttime timeperiodstart tradetime unix unixtime "
    "unixtimestamp epoch ts tsevent windowstart localtime gmttime utctime timestamputc datetimeutc candledatetimeutc "
    "日期时间 交易时间 date tradedate tradingdate tradingday tradedt traddt dtyyyymmdd day 日期 交易日期 交易日 "
    "日付 날짜 일자 datum fecha data дата ds dt begin start time 时间 時間 t closetime endtime",
    "time": "time 时间 時間 時刻 timeofday hour uhrzeit zeit hora heure время",
    "open": "open openprice priceopen openingprice opening opn pxopen 开盘 开盘价 開盤 開盤價 今开 始値 시가 eröffnung "
    "opnpric eröffnungskurs erster apertura abertura ouverture ouv otwarcie o",
    "high": "high highprice pricehigh highest highestprice pxhigh max 最高 最高价 最高價 高値 고가 hoch höchstkurs "
    "hghpric máximo máxima plushaut najwyzszy hi h",
    "low": "low lowprice pricelow lowest lowestprice pxlow min 最低 最低价 最低價 安値 저가 tief tiefstkurs "
    "lwpric mínimo mínima plusbas najnizszy lo l",
    "close": "close closeprice priceclose closingprice closing closelast 收盘 收盘价 收盤 收盤價 終値 종가 schluss "
    "clspric schlusskurs cierre fechamento clôture zamkniecie c last lastprice pxlast latest 最新价 zuletzt "
    "último dernier tradeprice price ltp settle",
    "volume": "volume vol basevolume volumebase baseassetvolume volumefrom volumetraded tradedvolume tradevolume "
    "totalvolume realvolume pxvolume sharestraded totaltradedquantity tottrdqty noofshares candleacctradevolume 成交量 "
    "ttltradgvol 成交股数 成交股數 出来高 거래량 volumen wolumen quantity quantidade cantidad quantité "
    "qty v tickvolume tickvol",
    "amount": "amount amt quotevolume quoteassetvolume quotevol volumequote volccyquote volumeto tradedvalue tottrdval "
    "dollarvolume candleacctradeprice money 成交额 成交金额 成交額 成交金額 売買代金 "
    "거래대금 ttltrfval sdqamount turnovervalue totalturnover turnover value",
    "adj_close": "adjclose adjustedclose closeadj closeadjusted adjcloseprice adjusted 复权收盘价 "
    "adjustmentclose sdqadjclose 調整後終値",
    "adj_factor": "adjfactor 复权因子",
    "pre_close": "preclose prevclose previousclose precloseprice prevcloseprice 昨收 昨收价 前收盘 前收盘价 前收 "
    "prvsclsgpric sdqpreclose",
}


def _without_accents(text: str) -> str:
    """Return `text` without accents on Latin letters, which many exports leave out."""
    return unicodedata.normalize("NFC", re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", text)))


_RANKS = {
    role: {name: rank for rank, name in enumerate(_without_accents(names).split())} for role, names in _NAMES.items()
}
ROLES = tuple(_NAMES)
NUMERIC_ROLES = tuple(role for role in ROLES if role not in ("symbol", "timestamp", "time"))
_MOST_COUNTED_NAMES = 1000  # A header shows itself within this many names, and matching more would be slow.
_UNCERTAIN_AMOUNTS = {"turnover", "value"}  # These mean the amount in some files, and a rate or the like in others.
# After a name, these words make it another quantity, as in "Close (adj)" or "Volume MA". Other words are units.
_NOT_A_UNIT = re.compile(
    r"%|adj|复权|prev|rate|ratio|change|chg|avg|average|weighted|^([se]?ma\d*|\d+|buy|sell|up|down|delta|osc)$"
)
# These words, and their first letters, name a role even with a prefix or a suffix.
_AFFIXED_WORDS = {word: role for role in (*PRICES, "volume") for word in (role, role[0])}


class Match(NamedTuple):
    """The columns that could fill each role, by position.

    Attributes:
        candidates: the columns for each role, best first.
        duplicates: for each role, the other columns whose name fits exactly as well as the best.
        uncertain: the candidates for the amount that count only if their values behave like one.
        given: the roles that the user set in `columns`.
        other_times: the columns, besides the best, whose name suggests a timestamp.
        one_of_several_quotes: whether the prices are one of several sets, such as the bids beside the asks.
    """

    candidates: dict[str, list[int]]
    duplicates: dict[str, list[int]]
    uncertain: frozenset[int]
    given: frozenset[str]
    other_times: list[int]
    one_of_several_quotes: bool

    def first(self, role: str) -> int | None:
        """Return the best column for `role`, or None if there is none."""
        return self.candidates[role][0] if self.candidates.get(role) else None

    def taken(self) -> set[int]:
        """Return the columns that are a candidate for any role."""
        return set().union(*self.candidates.values())


class _Rank(NamedTuple):
    """How well a name fits a role. Lower is better."""

    synonym: int  # This is the position in the role's list of names.
    unit_removed: bool
    capital_letter: bool  # Beside a time "t", "T" is a ticker or a closing time.


def match_columns(names: Sequence[str], given: Mapping[Any, Any] | None = None) -> Match:
    """Match the names of columns to roles.

    Args:
        names: the names.
        given: the user's `columns`. It maps a role to a name, a position from 0 or None; or a name to a role.

    Raises:
        DataError: if `given` names a column that is not there.
        OptionError: if it has an unknown role.
    """
    return _match(tuple(names), tuple(_resolve_given(names, key, value) for key, value in (given or {}).items()))


def count_known(names: Sequence[str], given: Mapping[Any, Any] | None = None) -> int:
    """Return how many roles the cells `names` name, or how many of them `given` mentions, if that is more."""
    distinct = tuple(dict.fromkeys(names))[:_MOST_COUNTED_NAMES]
    roles = sum(bool(positions) for positions in _match(distinct, ()).candidates.values())
    if not given:
        return roles
    mentioned = {str(word).strip() for word in (*given.keys(), *given.values()) if not str(word).isdigit()}
    return max(roles, sum(name.strip() in mentioned for name in names))


def format_names(names: Sequence[str]) -> str:
    """Return `names` as a list for a message, shortened if they are many or long."""
    return ", ".join(repr(name[:30]) for name in names[:16]) + (", ..." if len(names) > 16 else "")


def _words(name: str) -> list[str]:
    """Split a name into lower-case words, at punctuation and at the capitals of camelCase."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name))
    unnumbered = re.sub(r"^\s*\d+[a-z]?\.\s", "", spaced)  # Alpha Vantage writes "1. open".
    return re.findall(r"[^\W_]+|%", _without_accents(unnumbered.lower()))


@lru_cache(maxsize=4096)
def _keys(name: str) -> tuple[str, ...]:
    """Return a name as `_NAMES` would spell it. If it ends in a unit such as "(USD)", a second key leaves that out."""
    whole = "".join(_words(name))
    parts = re.fullmatch(r"(?P<stem>.+?)[(\[](?P<unit>.*)[)\]]\s*", unicodedata.normalize("NFKC", name))
    if parts and not _NOT_A_UNIT.search(parts["unit"].lower()):
        return whole, "".join(_words(parts["stem"]))
    return (whole,)


def _rank(role: str, name: str) -> _Rank | None:
    for i, key in enumerate(_keys(name)):
        if key in _RANKS[role]:
            return _Rank(_RANKS[role][key], unit_removed=i > 0, capital_letter=len(name) == 1 and name != key)
    return None


def _position(names: Sequence[str], wanted: Any) -> int | None:
    """Find the column that the user means: by its exact name, else by its words in any case, else by its position."""
    text = str(wanted).strip()
    for normalise in (str.strip, _words):
        for i, name in enumerate(names):
            if normalise(name) == normalise(text):
                return i
    return int(text) if text.isdigit() and int(text) < len(names) else None


def _resolve_given(names: Sequence[str], key: Any, value: Any) -> tuple[str, int | None]:
    """Return the role and the position that one item of `columns` gives, whichever way round it is written."""
    if key in ROLES and value is None:
        return key, None
    for role, name in ((key, value), (value, key)):
        if role in ROLES and (position := _position(names, name)) is not None:
            return role, position
    if key in ROLES or value in ROLES:
        raise DataError(f"`columns` names {value if key in ROLES else key!r}, which is not among {format_names(names)}")
    raise OptionError(f"`columns` has no role {key!r}: the roles are {', '.join(ROLES)}")


@lru_cache(maxsize=256)
def _match(names: tuple[str, ...], given: tuple[tuple[str, int | None], ...]) -> Match:
    taken = {position for _, position in given}
    free = {i: name for i, name in enumerate(names) if i not in taken}
    candidates, duplicates = {}, {}
    for role in ROLES:
        ranked = sorted((rank, i) for i, name in free.items() if (rank := _rank(role, name)) is not None)
        candidates[role] = [i for _, i in ranked]
        duplicates[role] = [i for rank, i in ranked[1:] if rank == ranked[0][0]]
    quotes = {} if all(candidates[role] for role in ("open", "high", "low")) else _prices_with_affix(free)
    # Of several sets of prices, the mid prices are taken, or else the bids, or else none.
    candidates |= next(iter(quotes.values())) if len(quotes) == 1 else quotes.get("mid", quotes.get("bid", {}))

    # Of "Volume BTC" and "Volume USDT", only the values tell which is the amount. So every volume after the first is
    # also an uncertain candidate for the amount.
    matched = set().union(*candidates.values())
    volumes = candidates["volume"] + [i for i, name in free.items() if i not in matched and _is_volume_in_unit(name)]
    uncertain = {i for i in candidates["amount"] if _keys(names[i])[-1] in _UNCERTAIN_AMOUNTS} | set(volumes[1:])
    candidates["volume"] = volumes
    candidates["amount"] = candidates["amount"] + volumes[1:]

    for role, position in given:
        candidates[role] = [] if position is None else [position]
        duplicates[role] = []
    # A column called "time" is the time of day only if another column is the timestamp.
    candidates["time"] = [i for i in candidates["time"] if i not in candidates["timestamp"][:1]]
    other_times = []
    if candidates["timestamp"] and candidates["timestamp"][0] in free:
        other_times = candidates["timestamp"][1:]
        other_times += [i for i, name in free.items() if i not in matched and {"date", "time"} & set(_words(name))]
    given_roles = frozenset(role for role, _ in given)
    return Match(candidates, duplicates, frozenset(uncertain), given_roles, other_times, len(quotes) > 1)


def _is_volume_in_unit(name: str) -> bool:
    words = _words(name)
    return len(words) == 2 and words[0] in ("volume", "vol") and not _NOT_A_UNIT.search(words[1])


def _prices_with_affix(names: dict[int, str]) -> dict[str, dict[str, list[int]]]:
    """Return the candidates for each prefix or suffix that four prices share, as in AAPL.Open or BidOpen."""
    by_affix: dict[str, dict[str, list[int]]] = {}
    for i, name in names.items():
        words = _words(name)
        if len(words) < 2:
            continue
        for word, affix in ((words[-1], words[:-1]), (words[0], words[1:])):
            if word in _AFFIXED_WORDS:
                by_affix.setdefault("".join(affix), {})[_AFFIXED_WORDS[word]] = [i]
    return {affix: roles for affix, roles in by_affix.items() if roles.keys() >= set(PRICES)}
