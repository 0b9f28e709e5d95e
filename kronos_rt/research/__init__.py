"""Judging and using forecasts: walk-forward runs, metrics, calibration, backtests and simulation."""

from kronos_rt.research.backtest_report import Backtest
from kronos_rt.research.backtesting import backtest
from kronos_rt.research.evaluation import evaluate
from kronos_rt.research.evaluation_report import Evaluation
from kronos_rt.research.simulation import simulate

__all__ = ["Backtest", "Evaluation", "backtest", "evaluate", "simulate"]
