"""Judging and using forecasts: walk-forward runs, metrics, calibration, backtests and simulation."""

from kronos_rt.research.backtesting import Backtest, backtest
from kronos_rt.research.evaluation import Evaluation, evaluate
from kronos_rt.research.simulation import simulate

__all__ = ["Backtest", "Evaluation", "backtest", "evaluate", "simulate"]
