"""A module for each command, found by listing this package.

A module's docstring is its help: a line of summary, then any more text and examples. It defines
`add_arguments(parser)` and `run(args)`, which may return an exit status. Every module is imported for `--help`, so
whatever takes time to import, NumPy included, is imported inside `run`.
"""
