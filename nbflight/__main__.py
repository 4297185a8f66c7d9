from nbflight.cli import main

raise SystemExit(main())
