from dltop.cli.main import main

raise SystemExit(main())
