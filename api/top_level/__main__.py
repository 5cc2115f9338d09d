import sys

from gemma3n.api.cli import main

sys.exit(main())
