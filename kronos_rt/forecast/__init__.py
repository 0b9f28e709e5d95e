"""A stateless forecast: its settings, its inputs, sampling, the result, calibration and the plot."""
