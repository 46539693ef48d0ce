"""`python -m ppl_callbacks`, which is also how `torchrun -m` starts the command."""

from ppl_callbacks.cli import main

raise SystemExit(main())
