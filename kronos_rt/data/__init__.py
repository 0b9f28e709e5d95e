"""Bars as arrays: series, clocks, cleaning, scaling and timetables. File formats are in `kronos_rt.io`.

Importing these modules loads NumPy and not pandas, so that a stream's update can use them.
"""
