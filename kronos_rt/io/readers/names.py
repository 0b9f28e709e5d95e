"""Which column is which, by name."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from kronos_rt.data.series import PRICES
from kronos_rt.errors import DataError, OptionError

# Each role's names, best first, in lower case and without spaces or punctuation. A name must match whole, so
# look-alikes (vwap, turnover_rate, open_interest, Volume MA) are nobody's.
_NAMES = {
    "symbol": "symbol ticker tscode code stockcode 股票代码 证券代码 代码 代碼 合约代码 symbolcode "
    "tradingsymbol tckrsymb windcode sinfowindcode sym secid instrument instrumentid orderbookid uniqueid itemid "
    "pair asset stock security ric isin name 股票名称 名称",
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
    "ttltradgvol 成交股数 成交股數 出来高 거래량 volumen wolumen quantity qty v tickvolume tickvol",
    "amount": "amount amt quotevolume quoteassetvolume quotevol volumequote volccyquote volumeto tradedvalue tottrdval "
    "dollarvolume candleacctradeprice money 成交额 成交金额 成交額 成交金額 売買代金 "
    "거래대금 ttltrfval sdqamount turnovervalue totalturnover turnover value",
    "adj_close": "adjclose adjustedclose closeadj closeadjusted adjcloseprice adjusted 复权收盘价 "
    "adjustmentclose sdqadjclose 調整後終値",
    "adj_factor": "adjfactor 复权因子",
    "pre_close": "preclose prevclose previousclose precloseprice prevcloseprice 昨收 昨收价 前收盘 前收盘价 前收 "
    "prvsclsgpric sdqpreclose",
}
_RANKS = {role: {name: rank for rank, name in enumerate(names.split())} for role, names in _NAMES.items()}
ROLES = tuple(_NAMES)
NUMERIC_ROLES = ROLES[3:]
_DOUBTFUL = {"turnover", "value"}  # an amount in some files, a rate or anything else in others
_NOT_A_UNIT = re.compile(
    r"%|adj|复权|prev|rate|ratio|change|chg|avg|average|weighted|^([se]?ma\d*|\d+|buy|sell|up|down|delta|osc)$"
)
_PRICE_WORDS = {word: role for role in PRICES for word in (role, role[0])} | {"volume": "volume", "v": "volume"}


class Match(NamedTuple):
    """The columns that could fill each role, by position and best first."""

    candidates: dict[str, list[int]]
    rivals: dict[str, list[int]]  # further columns with the very name of the best
    doubtful: frozenset[int]  # amounts, if their values bear it out
    by_hand: frozenset[str]

    def first(self, role: str) -> int | None:
        return self.candidates[role][0] if self.candidates.get(role) else None


def _words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name))
    return re.findall(r"[^\W_]+|%", re.sub(r"^\s*\d+[a-z]?\.\s", "", spaced).lower())  # "1. open"


@lru_cache(maxsize=4096)
def _keys(name: str) -> tuple[str, ...]:
    """A name as the table spells it; then, if it ends in a unit such as "(USD)", without that."""
    whole = "".join(_words(name))
    unit = re.fullmatch(r"(.+?)[(\[](.*)[)\]]\s*", unicodedata.normalize("NFKC", name))
    if unit and not _NOT_A_UNIT.search(unit[2].lower()):
        return whole, "".join(_words(unit[1]))
    return (whole,)


def _rank(role: str, name: str) -> tuple[int, int, bool] | None:
    ranks = _RANKS[role]
    # A single letter's case matters: beside a time "t", "T" is a ticker or a closing time.
    found = ((ranks[key], cut, len(name) == 1 and name != key) for cut, key in enumerate(_keys(name)) if key in ranks)
    return next(found, None)


def count_known(names: Sequence[str], by_hand: Mapping[Any, Any] | None = None) -> int:
    """How many roles a row of cells names: a header names several."""
    given = {str(side).strip() for pair in (by_hand or {}).items() for side in pair if not str(side).isdigit()}
    roles = _match(tuple(names), ()).candidates
    return max(sum(map(bool, roles.values())), sum(name.strip() in given for name in names))


def match_columns(names: Sequence[str], by_hand: Mapping[Any, Any] | None = None) -> Match:
    """Match names to roles. `by_hand` maps a role to a name, a position from 0 or None; or a name to a role."""
    if by_hand is not None and not isinstance(by_hand, Mapping):
        raise OptionError("columns must map roles to the data's names, like {'close': 'Last'}")
    return _match(tuple(names), tuple(_by_hand(names, key, value) for key, value in (by_hand or {}).items()))


def _position(names: Sequence[str], name: Any) -> int | None:
    text = str(name).strip()
    for fold in (str.strip, _words):
        if found := [i for i, other in enumerate(names) if fold(other) == fold(text)]:
            return found[0]
    return int(text) if text.isdigit() and int(text) < len(names) else None


def _by_hand(names: Sequence[str], key: Any, value: Any) -> tuple[str, int | None]:
    if key in ROLES and value is None:
        return key, None
    for role, name in ((key, value), (value, key)):
        if role in ROLES and (position := _position(names, name)) is not None:
            return role, position
    if key in ROLES or value in ROLES:
        raise DataError(f"`columns` names {value if key in ROLES else key!r}, which is not among {listing(names)}")
    raise OptionError(f"`columns` has no role {key!r}: the roles are {', '.join(ROLES)}")


def listing(names: Sequence[str]) -> str:
    """Column names for a message."""
    return ", ".join(repr(name[:30]) for name in names[:16]) + (", ..." if len(names) > 16 else "")


@lru_cache(maxsize=256)
def _match(names: tuple[str, ...], by_hand: tuple[tuple[str, int | None], ...]) -> Match:
    taken = {position for _, position in by_hand}
    free = {i: name for i, name in enumerate(names) if i not in taken}
    candidates, rivals = {}, {}
    for role in ROLES:
        ranked = sorted((rank, i) for i, name in free.items() if (rank := _rank(role, name)))
        candidates[role] = [i for _, i in ranked]
        rivals[role] = [i for rank, i in ranked[1:] if rank == ranked[0][0]]
    if not all(candidates[role] for role in PRICES[:3]):
        candidates |= _with_affix(free)

    # "Volume BTC" and "Volume USDT": the values tell which is the amount.
    known = {i for positions in candidates.values() for i in positions}
    in_units = [
        i
        for i, words in ((i, _words(name)) for i, name in free.items() if i not in known)
        if len(words) == 2 and words[0] in ("volume", "vol") and not _NOT_A_UNIT.search(words[1])
    ]
    volumes = candidates["volume"] + in_units
    doubtful = {i for i in candidates["amount"] if _keys(names[i])[-1] in _DOUBTFUL} | set(volumes[1:])
    candidates |= {"volume": volumes, "amount": candidates["amount"] + volumes[1:]}

    for role, position in by_hand:
        candidates[role], rivals[role] = [] if position is None else [position], []
    candidates["time"] = [i for i in candidates["time"] if [i] != candidates["timestamp"][:1]]
    return Match(candidates, rivals, frozenset(doubtful), frozenset(role for role, _ in by_hand))


def _with_affix(names: dict[int, str]) -> dict[str, list[int]]:
    """Four prices that share a prefix or a suffix: AAPL.Open, or BidOpen. Of several sets, only mid or bid is taken."""
    sets: dict[str, dict[str, list[int]]] = {}
    for i, name in names.items():
        words = _words(name)
        for word, rest in ((words[-1], words[:-1]), (words[0], words[1:])) if len(words) > 1 else ():
            if word in _PRICE_WORDS:
                sets.setdefault("".join(rest), {})[_PRICE_WORDS[word]] = [i]
    whole = {affix: roles for affix, roles in sets.items() if all(role in roles for role in PRICES)}
    return next(iter(whole.values())) if len(whole) == 1 else whole.get("mid", whole.get("bid", {}))
