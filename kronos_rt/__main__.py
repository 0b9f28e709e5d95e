from kronos_rt.cli.main import script

raise SystemExit(script())
