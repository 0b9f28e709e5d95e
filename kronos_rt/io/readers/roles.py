"""Telling the roles of columns from their values, where names are missing or can mislead."""

from collections.abc import Callable, Sequence
from itertools import permutations

import numpy as np

from kronos_rt.data.clock import MINUTE
from kronos_rt.data.series import PRICES
from kronos_rt.errors import DataError
from kronos_rt.io.readers.dates import has_date_shape, is_timestamp, read_clock
from kronos_rt.io.readers.names import Match, format_names
from kronos_rt.io.readers.numbers import BLANKS, is_number
from kronos_rt.io.readers.sheet import ReadOptions, Sheet, cell_text, holds_times, to_arrow
from kronos_rt.io.readers.times import TimeReader

Numbers = Callable[[int], np.ndarray]  # This returns the parsed values of the column at a position.
_SAMPLE_ROWS = 500  # This many rows are enough to judge a column by.


def first_cells(sheet: Sheet, position: int) -> list[str]:
    """Return the first values of the column of `sheet` at `position` as text, without the blank ones."""
    cells = (cell_text(cell).strip() for cell in to_arrow(sheet.column(position)[:50]).to_pylist())
    return [cell for cell in cells if cell.lower() not in BLANKS]


def _mostly(test: Callable[[str], object], cells: list[str]) -> bool:
    return 2 * sum(bool(test(cell)) for cell in cells) > len(cells)


def find_time(sheet: Sheet, match: Match, note: Callable[[str], None]) -> int:
    """Return the position of the timestamps, among the columns of `sheet` that `match` gives no role.

    A choice among several named columns is told to `note`.

    Raises:
        DataError: if no column holds timestamps, or it is unclear which of several is meant.
    """
    taken = match.taken()
    free = [i for i in range(len(sheet.names)) if i not in taken]
    if sheet.has_header:
        found = [i for i in free if holds_times(sheet.column(i))] or [i for i in free if _reads_as_times(sheet, i)]
        # Of several, take the first column or an unnamed last one, since an index is written at either end.
        if len(found) == 1:
            return found[0]
        if found and (found[0] == 0 or sheet.names[found[-1]] == ""):
            chosen = 0 if found[0] == 0 else found[-1]
            note(f"took {sheet.names[chosen] or 'the index'!r} as the timestamp, of {len(found)} columns of times")
            return chosen
    else:
        for i in free:
            cells = first_cells(sheet, i)
            if _mostly(is_timestamp, cells) and not _are_quantities(cells):
                return i
            if _mostly(has_date_shape, cells):
                raise DataError(
                    f"column {i} looks like the dates, but {cells[0][:40]!r} is not a date of the common calendar: "
                    "if its years count from another era, give its position as the timestamp in `columns`"
                )
    raise DataError(f"can't tell the timestamp column among {format_names(sheet.names)}: name it in `columns`")


def _reads_as_times(sheet: Sheet, position: int) -> bool:
    cells = first_cells(sheet, position)
    # Any large number looks like an epoch, so numbers count only in a column that could be an index.
    could_be_index = position == 0 or sheet.names[position] in ("", "index")
    return _mostly(is_timestamp, cells) and (could_be_index or not is_number(cells[0])) and not _are_quantities(cells)


def _are_quantities(cells: list[str]) -> bool:
    """Return whether these are large numbers that go far up and down, as volumes do and epochs don't."""
    numbers = np.array([float(cell) for cell in cells if cell.isdecimal()])
    if len(numbers) < 2:
        return False
    rises = np.count_nonzero(numbers[1:] > 1.2 * numbers[:-1])
    falls = np.count_nonzero(numbers[:-1] > 1.2 * numbers[1:])
    return bool(min(rises, falls) > 0.1 * len(numbers))


def regular_time(sheet: Sheet, best: int, others: list[int], options: ReadOptions) -> int:
    """Choose among several columns of times. One on a regular grid holds the bars' times, and not their last trades'.

    Args:
        sheet: the table.
        best: the position of the column whose name fits best. It is kept unless another is regular and it is not.
        others: the positions of the other columns that may hold times.
        options: the user's options.
    """

    def steps(position: int) -> np.ndarray:
        reader = TimeReader(sheet.names[position], str, options)
        column = to_arrow(sheet.column(position)[:_SAMPLE_ROWS]).drop_null()
        # In a short file the sample would reach a footer, so its last rows are left out.
        column = column[: max(len(column) - 5, 5)]
        try:
            return np.diff(np.unique(reader.read(column).instants)) if len(column) else np.empty(0, np.int64)
        except DataError:
            return np.empty(0, np.int64)

    def is_regular(steps: np.ndarray) -> bool:
        # Daylight saving moves daily and weekly bars by an hour or half of one.
        return bool(np.gcd.reduce(steps) >= min(np.median(steps) / 50, 30 * MINUTE))

    best_steps = steps(best)
    if len(best_steps) < 2 or is_regular(best_steps):
        return best
    for i in others:
        other_steps = steps(i)
        # A column with fewer distinct times, such as the dates of intraday bars, would merge bars.
        if len(other_steps) >= len(best_steps) and is_regular(other_steps):
            return i
    return best


def label_by_position(sheet: Sheet, match: Match, timestamp: int) -> tuple[dict[str, int], list[int]]:
    """Sort out the columns of a table that has no header.

    Args:
        sheet: the table.
        match: the roles that the user gave.
        timestamp: the position of the dates or timestamps.

    Returns:
        The positions of the roles "symbol" and "time", where found; and the positions of the columns of numbers.
    """
    taken = match.taken() | {timestamp}
    cells = {i: first_cells(sheet, i) for i in range(len(sheet.names)) if i not in taken}
    numeric = [i for i in cells if i > timestamp and _mostly(is_number, cells[i])]
    found = {}

    after_date = cells.get(timestamp + 1, [])
    compact = len(numeric) > 4 and _is_compact_clock(after_date, first_cells(sheet, timestamp))
    if compact or _mostly(lambda cell: ":" in cell and read_clock(cell), after_date):
        found["time"] = timestamp + 1

    # The symbol is the first column of words before the numbers. Six digits before the date count too, because they
    # are a stock's code in Shanghai, Shenzhen and Seoul.
    for i in cells:
        if i == found.get("time") or i >= min(numeric, default=0):
            continue
        is_code = i < timestamp and _mostly(lambda cell: len(cell) == 6 and cell.isdigit(), cells[i])
        if is_code or _mostly(lambda cell: not is_number(cell) and not is_timestamp(cell), cells[i]):
            found["symbol"] = i
            break
    return found, [i for i in numeric if i not in found.values()]


def _is_compact_clock(cells: list[str], dates: list[str]) -> bool:
    """Return whether digits after a date are times such as 093000: the dates repeat, or the digits are zero-padded."""
    if not cells or not all(cell.isdigit() and len(cell) <= 6 and cell[-2:].zfill(2) < "60" for cell in cells):
        return False
    dates_have_no_time = max(map(len, dates)) <= 10
    dates_repeat = 2 * len(set(dates)) <= len(dates)
    return dates_have_no_time and (dates_repeat or cells[0].startswith("0"))


def label_numbers(numeric: list[int], numbers: Numbers, newest_first: bool) -> dict[str, int]:
    """Find the prices, the volume and the amount among unnamed columns. Exchanges write them in several orders.

    Args:
        numeric: the positions of the columns of numbers.
        numbers: returns a column's values.
        newest_first: whether the rows run backwards in time.

    Returns:
        The position of each role that was found.

    Raises:
        DataError: if no four neighbouring columns make candles.
    """
    step = -1 if newest_first else 1
    sample = {i: numbers(i)[:_SAMPLE_ROWS][::step] for i in numeric[:8]}
    for start in range(len(sample) - 3):
        prices = _candle_order(sample, numeric[start : start + 4])
        if prices is not None:
            break
    else:
        raise DataError("there is no header, and the numbers are not candles: name the prices in `columns`")
    found = dict(zip(PRICES, prices, strict=True))
    _, highs, lows, closes = (sample[i] for i in prices)

    others = [i for i in sample if i not in prices and not _follows_price(sample[i], lows, highs, closes)]
    unsigned = [i for i in others if not is_signed(sample[i])]
    # The best evidence is a pair whose ratio is the price. The columns after the prices are tried first.
    for volume, amount in permutations(sorted(unsigned, key=lambda i: i < max(prices)), 2):
        if _is_amount(sample[amount], sample[volume], lows, highs):
            return found | {"volume": volume, "amount": amount}
    after_prices = [i for i in others if i > max(prices)]
    if after_prices and after_prices[0] in unsigned:
        found["volume"] = after_prices[0]
    return found


def is_signed(values: np.ndarray) -> bool:
    """Return whether `values` are often negative, as a change is and a volume is not. A repeated -1 only marks gaps."""
    negative = values[values < 0]
    return len(negative) > max(1, 0.1 * len(values)) and bool(negative.min() < negative.max())


def _follows_price(values: np.ndarray, lows: np.ndarray, highs: np.ndarray, closes: np.ndarray) -> bool:
    """Return whether values are another price: within the bar like an average, or in step with an adjusted close."""
    with np.errstate(all="ignore"):
        ratios = values / closes
        inside = (values >= lows) & (values <= highs)
        in_step = (np.abs(ratios[1:] / ratios[:-1] - 1) < 0.02) & (values[1:] != values[:-1])
    return bool(inside.mean() > 0.8 or (len(in_step) > 4 and in_step.mean() > 0.6))


def _candle_order(sample: dict[int, np.ndarray], four: list[int]) -> tuple[int, ...] | None:
    """Return four columns in the order open, high, low, close, or None if they don't make candles."""
    complete = np.logical_and.reduce([np.isfinite(sample[i]) for i in four])
    values = {i: sample[i][complete] for i in four}

    def count_valid(order: Sequence[int]) -> int:
        opens, highs, lows, closes = (values[i] for i in order)
        return int(((highs >= np.maximum(opens, closes)) & (lows <= np.minimum(opens, closes))).sum())

    # Swapping open and close gives a tie, and `max` then keeps the earlier column as the open.
    order = max(permutations(four), key=count_valid)
    if not count_valid(order) or count_valid(order) < 0.9 * complete.sum():
        return None
    opens, highs, lows, closes = (values[i] for i in order)
    # A volume would pass for a high, and a flag for a low. But a real bar's range is about as large as its moves.
    mean_move = np.abs(np.diff(closes, prepend=opens[0])).mean()
    if np.median(highs - lows) > max(10 * mean_move, 0.5 * np.median(np.abs(closes))):
        return None
    # A bar opens near the previous close. If the reverse is clearly truer, open and close are swapped.
    if len(opens) > 8:
        gap = np.median(np.abs(opens[1:] - closes[:-1]))
        gap_if_swapped = np.median(np.abs(closes[1:] - opens[:-1]))
        if gap_if_swapped < 0.6 * gap:
            return order[3], order[1], order[2], order[0]
    return order


def _is_amount(amounts: np.ndarray, volumes: np.ndarray, lows: np.ndarray, highs: np.ndarray) -> bool:
    """Return whether amount over volume is a price within the bar, for most bars that traded."""
    traded = (amounts > 0) & (volumes > 0)
    if not traded.any():
        return False
    prices = amounts[traded] / volumes[traded]
    return bool(np.mean((prices > 0.995 * lows[traded]) & (prices < 1.005 * highs[traded])) > 0.8)


def _is_amount_of_contracts(amounts: np.ndarray, volumes: np.ndarray, lows: np.ndarray, highs: np.ndarray) -> bool:
    """Return whether amount over volume rises and falls with the price, whatever a contract or a lot is worth."""
    traded = (amounts > 0) & (volumes > 0) & (lows > 0) & (highs > 0)
    if np.count_nonzero(traded) < 10:
        return False
    ratios = np.log(amounts[traded] / volumes[traded])
    prices = np.log(lows[traded] + highs[traded])
    return bool(np.std(ratios - prices) < 0.5 * np.std(prices))


def _is_amount_in_other_units(amounts: np.ndarray, volumes: np.ndarray, lows: np.ndarray, highs: np.ndarray) -> bool:
    """Return whether these are amounts where the volume is in lots or contracts, or the money is in thousands.

    A turnover rate is not: it is tiny, and doesn't follow the price.
    """
    traded = (amounts > 0) & (volumes > 0) & (lows > 0)
    if not traded.any():
        return False
    unit = np.median(amounts[traded] / volumes[traded] / lows[traded])
    return bool(unit > 0.5) or _is_amount(amounts / 10 ** np.round(np.log10(unit)), volumes, lows, highs)


def choose_volumes(match: Match, names: Sequence[str], numbers: Numbers, prices: dict[str, int]) -> dict[str, int]:
    """Choose the volume and the amount among the columns that are named like them.

    Args:
        match: the candidates.
        names: the names of all columns.
        numbers: returns a column's values.
        prices: the position of each price.

    Returns:
        The positions of the roles "volume" and "amount", where found.

    Raises:
        DataError: if a column that is surely the volume or the amount has a cell that is not a number.
    """
    volumes, amounts = match.candidates["volume"], match.candidates["amount"]
    if not volumes:
        for i in amounts:
            # With no volume to compare with, only its size tells an amount from a rate.
            if i not in match.uncertain or np.nanmax(numbers(i), initial=0) > 1000:
                return {"amount": i}
        return {}

    volume = volumes[0]
    if len(volumes) > 1:  # A broker that has no real volume writes zeros beside its tick volume.
        volume = next((i for i in volumes if (numbers(i) > 0).any()), volume)
    amounts = [i for i in amounts if i != volume]
    if not amounts:
        return {"volume": volume}
    if "amount" in match.given or (names[amounts[0]] == "amount" and names[volumes[0]] == "volume"):
        return {"volume": volume, "amount": amounts[0]}

    volume_values, lows, highs = (numbers(i)[-_SAMPLE_ROWS:] for i in (volume, prices["low"], prices["high"]))
    for i in amounts:
        try:
            values = numbers(i)[-_SAMPLE_ROWS:]
        except DataError:
            if i in match.uncertain:  # It may be a turnover such as "0.5%".
                continue
            raise
        if _is_amount(values, volume_values, lows, highs):
            return {"volume": volume, "amount": i}
        swapped = (volume_values, values, lows, highs)
        if "volume" not in match.given and (_is_amount(*swapped) or _is_amount_of_contracts(*swapped)):
            return {"volume": i, "amount": volume}  # Some exchanges name them the other way round.
        if i not in match.uncertain:
            return {"volume": volume, "amount": i}
        if _is_amount_of_contracts(values, volume_values, lows, highs):
            return {"volume": volume, "amount": i}
        if i not in volumes and _is_amount_in_other_units(values, volume_values, lows, highs):
            return {"volume": volume, "amount": i}
    return {"volume": volume}
