import sys

from pipeline.cli import main

sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
sys.exit(main())
