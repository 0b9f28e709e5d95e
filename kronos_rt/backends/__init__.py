"""The backends that an engine can run on. opening.py chooses one, and the other modules open theirs."""
