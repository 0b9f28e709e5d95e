"""`python -m kronos_rt` runs the `kronos-rt` command."""

from kronos_rt.cli.main import main

raise SystemExit(main())
