"""Which column is which, where names are missing or can mislead: the values decide."""

from collections.abc import Callable, Sequence
from itertools import permutations

import numpy as np
import pyarrow as pa

from kronos_rt.data.series import PRICES
from kronos_rt.errors import DataError
from kronos_rt.io.readers.dates import is_timestamp, read_clock
from kronos_rt.io.readers.names import Match, listing
from kronos_rt.io.readers.numbers import BLANKS, is_number
from kronos_rt.io.readers.sheet import Sheet, arrow, cell_text

Numbers = Callable[[int], np.ndarray]  # a column's parsed values, by position
_SAMPLE = 500  # rows that are enough to judge by


def first_cells(sheet: Sheet, i: int) -> list[str]:
    """A column's first values that are not blank, as text."""
    cells = (cell_text(cell).strip() for cell in arrow(sheet.column(i)[:50]).to_pylist())
    return [cell for cell in cells if cell.lower() not in BLANKS]


def _mostly(test: Callable[[str], object], cells: list[str]) -> bool:
    return 2 * sum(bool(test(cell)) for cell in cells) > len(cells)


def find_time(sheet: Sheet, match: Match) -> int:
    """The position of timestamps whose column has no known name."""
    taken = {i for positions in match.candidates.values() for i in positions}
    free = [i for i in range(len(sheet.names)) if i not in taken]
    if sheet.headed:
        kinds = {i: arrow(sheet.column(i)[:1]).type for i in free}
        found = [i for i, kind in kinds.items() if pa.types.is_timestamp(kind) or pa.types.is_date(kind)]
        # Any large number looks like an epoch, so those count only at either end, where an index stands.
        found = found or [
            i
            for i in free
            if _mostly(is_timestamp, cells := first_cells(sheet, i))
            and (i == 0 or sheet.names[i] in ("", "index") or not is_number(cells[0]))
        ]
        if len(found) == 1 or (found and (found[0] == 0 or sheet.names[found[-1]] == "")):
            return found[0] if found[0] == 0 else found[-1]
    elif found := [i for i in free if _mostly(is_timestamp, first_cells(sheet, i))]:
        return found[0]
    raise DataError(f"can't tell the timestamp column among {listing(sheet.names)}: name it in `columns`")


def label_by_position(sheet: Sheet, match: Match, time: int) -> tuple[dict[str, int], list[int]]:
    """The symbol and time-of-day columns of a table with no header, and the positions of its numbers."""
    taken = {time, *(i for positions in match.candidates.values() for i in positions)}
    cells = {i: first_cells(sheet, i) for i in range(len(sheet.names)) if i not in taken}
    numeric = [i for i in cells if i > time and _mostly(is_number, cells[i])]
    found = {}
    after = cells.get(time + 1, [])
    compact = len(numeric) > 4 and _is_compact_clock(after, first_cells(sheet, time))
    if compact or _mostly(lambda cell: ":" in cell and read_clock(cell), after):
        found["time"] = time + 1
    # Six digits are a stock's code in Shanghai, Shenzhen and Seoul, if they don't count the rows.
    codes = [i for i in cells if _mostly(lambda cell: len(cell) == 6 and cell.isdigit(), cells[i]) and i < time]
    words = [i for i in cells if _mostly(lambda cell: not is_number(cell) and not is_timestamp(cell), cells[i])]
    if symbols := [i for i in sorted(codes + words) if i != found.get("time") and i < min(numeric, default=0)]:
        found["symbol"] = symbols[0]
    return found, [i for i in numeric if i not in found.values()]


def _is_compact_clock(cells: list[str], dates: list[str]) -> bool:
    """Whether digits after a date are times such as 093000: the dates repeat, or the digits are padded."""
    if not cells or not all(cell.isdigit() and len(cell) <= 6 and cell[-2:].zfill(2) < "60" for cell in cells):
        return False
    return max(map(len, dates)) <= 10 and (2 * len(set(dates)) <= len(dates) or cells[0].startswith("0"))


def label_numbers(numeric: list[int], numbers: Numbers, newest_first: bool) -> dict[str, int]:
    """Prices, volume and amount among unnamed columns. Exchanges order prices in several ways, but a candle tells."""
    sample = {i: numbers(i)[:_SAMPLE][:: -1 if newest_first else 1] for i in numeric[:8]}
    order = next(filter(None, (_candle(sample, numeric[at : at + 4]) for at in range(len(sample) - 3))), None)
    if order is None:
        raise DataError("there is no header, and the numbers are not candles: name the prices in `columns`")
    found = dict(zip(PRICES, order, strict=True))
    _, highs, lows, closes = (sample[i] for i in order)

    def follows_price(values: np.ndarray) -> bool:  # an average or an adjusted close
        with np.errstate(all="ignore"):
            ratios = values / closes
            inside = (values >= lows) & (values <= highs)
            steady = (np.abs(ratios[1:] / ratios[:-1] - 1) < 0.02) & (values[1:] != values[:-1])
        return bool(inside.mean() > 0.8 or (len(steady) > 4 and steady.mean() > 0.6))

    rest = [i for i in sample if i not in order and not follows_price(sample[i])]
    if volumes := [i for i in rest if i > max(order)]:
        found["volume"] = volumes[0]
        if amounts := [
            i for i in rest if i != volumes[0] and _price_share(sample[i], sample[volumes[0]], lows, highs) > 0.8
        ]:
            found["amount"] = amounts[0]
    return found


def _candle(sample: dict[int, np.ndarray], four: list[int]) -> tuple[int, ...] | None:
    """Four columns in the order open, high, low, close, if they are those."""
    whole = np.logical_and.reduce([np.isfinite(sample[i]) for i in four])
    values = {i: sample[i][whole] for i in four}

    def valid(order: Sequence[int]) -> int:
        opens, highs, lows, closes = (values[i] for i in order)
        return int(((highs >= np.maximum(opens, closes)) & (lows <= np.minimum(opens, closes))).sum())

    order = max(permutations(four), key=valid)  # the first of equals keeps open before close
    if not valid(order) or valid(order) < 0.9 * whole.sum():
        return None
    opens, highs, lows, closes = (values[i] for i in order)
    # A volume is above every price, and a flag below, but a bar's range is about as large as its moves.
    moves = np.abs(np.diff(closes, prepend=opens[0])).mean()
    if np.median(highs - lows) > max(10 * moves, 0.5 * np.median(np.abs(closes))):
        return None
    # A bar opens near the close before it, not the other way round.
    if len(opens) > 8 and np.median(np.abs(closes[1:] - opens[:-1])) < 0.6 * np.median(np.abs(opens[1:] - closes[:-1])):
        return order[3], order[1], order[2], order[0]
    return order


def _price_share(amounts: np.ndarray, volumes: np.ndarray, lows: np.ndarray, highs: np.ndarray) -> float:
    """The share of bars in which amount over volume is a price within the bar."""
    traded = (amounts > 0) & (volumes > 0)
    prices = amounts[traded] / volumes[traded]
    return float(np.mean((prices > 0.995 * lows[traded]) & (prices < 1.005 * highs[traded]))) if len(prices) else 0.0


def choose_volumes(match: Match, names: Sequence[str], numbers: Numbers, prices: dict[str, int]) -> dict[str, int]:
    """The volume and the amount, among columns that are named like them."""
    volumes, amounts = match.candidates["volume"], match.candidates["amount"]
    found = {}
    if volumes:  # a broker with no real volume writes zeros beside its tick volume
        found["volume"] = next((i for i in volumes if len(volumes) == 1 or (numbers(i) > 0).any()), volumes[0])
    amounts = [i for i in amounts if i != found.get("volume")]
    if not amounts:
        return found
    if "amount" in match.by_hand or (names[amounts[0]] == "amount" and volumes and names[volumes[0]] == "volume"):
        return found | {"amount": amounts[0]}
    if not volumes:
        sure = [i for i in amounts if i not in match.doubtful or np.nanmax(numbers(i), initial=0) > 1000]
        return {"amount": sure[0]} if sure else {}

    def sample(i: int) -> np.ndarray:
        return numbers(i)[-_SAMPLE:]

    volume, lows, highs = sample(found["volume"]), sample(prices["low"]), sample(prices["high"])
    for i in amounts:
        try:
            amount = sample(i)
        except DataError:
            if i in match.doubtful:  # such as a turnover of "0.5%"
                continue
            raise
        if _price_share(amount, volume, lows, highs) > 0.8:
            return found | {"amount": i}
        if "volume" not in match.by_hand and _price_share(volume, amount, lows, highs) > 0.8:
            return {"volume": i, "amount": found["volume"]}  # some exchanges name them the other way round
        if i not in match.doubtful:
            return found | {"amount": i}
        if i not in volumes and (traded := (amount > 0) & (volume > 0) & (lows > 0)).any():
            # In lots, thousands or contracts it is still an amount; a rate is tiny, and has no price in it.
            unit = np.median(amount[traded] / volume[traded] / lows[traded])
            if unit > 0.5 or _price_share(amount / 10 ** np.round(np.log10(unit)), volume, lows, highs) > 0.8:
                return found | {"amount": i}
    return found
