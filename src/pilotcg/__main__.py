from pilotcg.cli import main

raise SystemExit(main())
