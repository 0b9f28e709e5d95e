"""Checks that the scripts in .ci/ run on other installs and platforms.

The files are named check_*.py so that `make test` does not collect them.
"""
