"""Bars in: reading, cleaning, normalising, and the timestamps that follow.

`series`, `clock`, `cleaning`, `scaling` and `schedule` need NumPy alone, so a stream's update can use them.
"""
