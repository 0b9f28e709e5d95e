"""A module for each command that `kronos_rt.cli.main` lists.

A module's docstring is its help: a line of summary, then any more text and examples. It defines
`add_arguments(parser)` and `run(args)`. `run` may return an exit status, and `main` prints any KronosError or OSError
that it raises. Every module is imported for `--help`, so whatever is slow to import, NumPy included, is imported inside
`run`.
"""
