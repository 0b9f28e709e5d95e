"""Judging and using forecasts: walk-forward runs, metrics, calibration, backtests and simulation."""
