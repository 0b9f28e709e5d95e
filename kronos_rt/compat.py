"""The reference's interface and numbers on our engine: change `from model import` to `from kronos_rt.compat import`.

Nothing is cleaned, shifted or repaired here, and the arithmetic around the model is the reference's float32.
"""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from tqdm import tqdm

from kronos_rt.backends.modules import engine_for
from kronos_rt.data.checks import whole_number
from kronos_rt.data.clock import calendar_fields
from kronos_rt.data.series import COLUMNS, PRICES
from kronos_rt.engine.job import Window, draw_uniforms
from kronos_rt.errors import BackendError, DataError, OptionError
from kronos_rt.forecast.settings import MAX_SAMPLES, Settings, checked_sampling
from kronos_rt.model.config import CALENDAR
from kronos_rt.model.label import ModelLabel
from kronos_rt.model.predictor import Kronos
from kronos_rt.model.tokenizer import KronosTokenizer

__all__ = ["Kronos", "KronosPredictor", "KronosTokenizer", "auto_regressive_inference", "calc_time_stamps"]

_EPSILON = 1e-5  # added to each deviation


class _Draw(NamedTuple):
    """The reference's sampling arguments."""

    pred_len: int
    T: float
    top_k: int | None
    top_p: float | None
    sample_count: int
    verbose: bool


def _mean_paths(tokenizer: Any, model: Any, context: int, windows: Sequence[Window], draw: _Draw) -> list[np.ndarray]:
    """For each window, the mean decoded bars of history and forecast that the context holds."""
    context = whole_number("max_context", context, 1)
    horizon = whole_number("pred_len", draw.pred_len, 1, context, " (max_context)")
    paths = whole_number("sample_count", draw.sample_count, 1, MAX_SAMPLES)
    top_p = 1.0 if draw.top_p is None else min(max(draw.top_p, 1e-9), 1.0)  # 0 keeps one token, and past 1 keeps all
    sampling = checked_sampling(draw.T, max(draw.top_k or 0, 0), top_p)
    Settings(horizon, paths, context, sampling).check_size(len(windows))
    engine = engine_for(model, tokenizer, context)
    for note in engine.label.notes:
        logging.getLogger("kronos_rt").warning("%s", note)
    seed = int(torch.randint(2**62, (), device="cpu"))
    uniforms = np.stack([draw_uniforms(seed, series, 0, paths, horizon) for series in range(len(windows))])
    with tqdm(total=uniforms.size // 2, unit="bar", disable=not draw.verbose) as bar:
        rollout = engine.forecast(windows, uniforms, sampling, bar.update)
    return [np.concatenate(parts)[-context:] for parts in zip(rollout.history, rollout.bars.mean(1), strict=True)]


def _windows(x: Any, x_stamp: Any, y_stamp: Any, clip: float) -> list[Window]:
    """From arrays or tensors: [series, bars, 6], [series, bars, 5] and [series, horizon, 5]."""
    bars, past, future = (
        np.asarray(part.detach().float().cpu() if torch.is_tensor(part) else part, np.float32)
        for part in (x, x_stamp, y_stamp)
    )
    if bars.ndim != 3 or not len(bars) or past.shape != (*bars.shape[:2], 5) or future.shape[::2] != past.shape[::2]:
        shapes = f"{bars.shape}, {past.shape} and {future.shape}"
        raise DataError(
            f"x, x_stamp and y_stamp must be [series, bars, 6], [.., 5] and [series, ahead, 5], not {shapes}"
        )
    stamps = np.concatenate([past, future], axis=1).astype(np.int32)
    return list(map(Window, bars.clip(-clip, clip), stamps))


def auto_regressive_inference(
    tokenizer: Any,
    model: Any,
    x: Any,
    x_stamp: Any,
    y_stamp: Any,
    max_context: int,
    pred_len: int,
    clip: float = 5,
    T: float = 1.0,
    top_k: int = 0,
    top_p: float = 0.99,
    sample_count: int = 5,
    verbose: bool = False,
) -> np.ndarray:
    """Normalised bars in; the mean of the last `max_context` decoded bars out, the forecast being the last of them."""
    draw = _Draw(pred_len, T, top_k, top_p, sample_count, verbose)
    return np.stack(_mean_paths(tokenizer, model, max_context, _windows(x, x_stamp, y_stamp, clip), draw))


def _stamps(timestamps: Any, name: str) -> np.ndarray:
    try:
        if pd.api.types.is_numeric_dtype(pd.Index(timestamps)):
            raise TypeError("these are numbers")
        times = pd.DatetimeIndex(timestamps)
    except (TypeError, ValueError) as error:
        raise DataError(f"{name} must be a Series or an index of timestamps: {error}") from None
    if times.hasnans:
        raise DataError(f"{name} has no time in row {times.isna().argmax()}")
    return calendar_fields(times.tz_localize(None).as_unit("ns").asi8)


def calc_time_stamps(x_timestamp: Any) -> pd.DataFrame:
    """Minute, hour, weekday, day and month of each timestamp."""
    index = x_timestamp.index if isinstance(x_timestamp, pd.Series) else None
    return pd.DataFrame(_stamps(x_timestamp, "x_timestamp"), index, list(CALENDAR))


def _values(frame: Any, name: str) -> np.ndarray:
    """float32 [bars, 6], a column after another in memory: the order of the sums decides some tokens."""
    if not isinstance(frame, pd.DataFrame):
        raise DataError(f"{name} must be a pandas DataFrame, not {type(frame).__name__}")
    if missing := [column for column in PRICES if column not in frame]:
        raise DataError(f"{name} has no column {', '.join(missing)}")
    if frame.empty:
        raise DataError(f"{name} has no rows")
    values = np.zeros((len(frame), len(COLUMNS)), np.float32, order="F")
    for i, column in enumerate(COLUMNS if "volume" in frame else PRICES):
        try:
            cells = frame[column] if column in frame else frame["volume"] * frame[list(PRICES)].mean(axis=1)
            values[:, i] = cells.to_numpy(np.float32, na_value=np.nan)
        except (TypeError, ValueError) as error:
            raise DataError(f"{name} must have one column {column}, of numbers: {error}") from None
        if not (finite := np.isfinite(values[:, i])).all():
            raise DataError(f"{name} has a NaN or an infinity in column {column}, row {frame.index[finite.argmin()]}")
    return values


class KronosPredictor:
    """Takes our modules or the reference's, and moves them to `device`: by default a CUDA GPU, or else the CPU."""

    def __init__(self, model: Any, tokenizer: Any, device: Any = None, max_context: int = 512, clip: float = 5) -> None:
        self.device = device if device is not None else "cuda:0" if torch.cuda.is_available() else "cpu"
        if torch.device(self.device).type == "cuda" and not torch.cuda.is_available():
            raise BackendError(f"PyTorch finds no GPU for device {device!r}: pass device='cpu', or leave it out")
        self.model, self.tokenizer = model.to(self.device), tokenizer.to(self.device)
        self.max_context, self.clip = max_context, clip
        self.price_cols, self.vol_col, self.amt_vol, self.time_cols = list(PRICES), "volume", "amount", list(CALENDAR)

    def generate(
        self,
        x: Any,
        x_stamp: Any,
        y_stamp: Any,
        pred_len: int,
        T: float,
        top_k: int,
        top_p: float,
        sample_count: int,
        verbose: bool,
    ) -> np.ndarray:
        """Normalised bars [series, bars, 6] in; the normalised mean forecast [series, pred_len, 6] out."""
        options = self.max_context, pred_len, self.clip, T, top_k, top_p, sample_count, verbose
        return auto_regressive_inference(self.tokenizer, self.model, x, x_stamp, y_stamp, *options)[:, -pred_len:]

    def predict(
        self,
        df: pd.DataFrame,
        x_timestamp: Any,
        y_timestamp: Any,
        pred_len: int,
        T: float = 1.0,
        top_k: int = 0,
        top_p: float = 0.9,
        sample_count: int = 1,
        verbose: bool = True,
    ) -> pd.DataFrame:
        """The mean of `sample_count` paths, indexed by `y_timestamp`."""
        draw = _Draw(pred_len, T, top_k, top_p, sample_count, verbose)
        return self._predict({"": (df, x_timestamp, y_timestamp)}, draw)[0]

    def predict_batch(
        self,
        df_list: Sequence[pd.DataFrame],
        x_timestamp_list: Sequence[Any],
        y_timestamp_list: Sequence[Any],
        pred_len: int,
        T: float = 1.0,
        top_k: int = 0,
        top_p: float = 0.9,
        sample_count: int = 1,
        verbose: bool = True,
    ) -> list[pd.DataFrame]:
        """`predict` for each frame, in one batch. Their lengths may differ."""
        lists = df_list, x_timestamp_list, y_timestamp_list
        if not all(isinstance(part, list | tuple) and len(part) == len(df_list) > 0 for part in lists):
            raise OptionError("df_list, x_timestamp_list and y_timestamp_list must be lists of one length, not empty")
        series = {f"_list[{i}]": one for i, one in enumerate(zip(*lists, strict=True))}
        return self._predict(series, _Draw(pred_len, T, top_k, top_p, sample_count, verbose))

    def _predict(self, series: dict[str, tuple[Any, ...]], draw: _Draw) -> list[pd.DataFrame]:
        """Each key follows an argument's name in an error."""
        windows, scales = [], []
        for suffix, (frame, past, future) in series.items():
            values, stamps = _values(frame, f"df{suffix}"), []
            for name, times, count in (("x_timestamp", past, len(values)), ("y_timestamp", future, draw.pred_len)):
                stamps.append(_stamps(times, name + suffix))
                if len(times) != count:
                    raise DataError(f"{name}{suffix} has {len(times)} timestamps for {count} bars")
            mean, scale = values.mean(0), values.std(0) + _EPSILON
            windows.append(Window(((values - mean) / scale).clip(-self.clip, self.clip), np.concatenate(stamps)))
            scales.append((mean, scale, future))
        decoded = _mean_paths(self.tokenizer, self.model, self.max_context, windows, draw)
        frames = [
            pd.DataFrame(bars[-draw.pred_len :] * scale + mean, future, list(COLUMNS))
            for bars, (mean, scale, future) in zip(decoded, scales, strict=True)
        ]
        for frame in frames:
            frame.attrs.update(ModelLabel("the model", getattr(self.model, "is_demo", False)).fields)
        return frames
