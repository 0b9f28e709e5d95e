"""The stream, its incoming bars, each symbol's state and windows, and snapshots."""
