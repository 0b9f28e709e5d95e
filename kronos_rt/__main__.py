from kronos_rt.cli.main import main

raise SystemExit(main())
