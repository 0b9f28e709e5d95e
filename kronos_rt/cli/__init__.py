"""The `kronos-rt` command."""
