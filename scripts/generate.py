"""`gemma3n generate`, as a script: python scripts/generate.py "Who goes there?" -m demo"""

import sys

from gemma3n.api.cli import main

if __name__ == "__main__":
    sys.exit(main(["generate", *sys.argv[1:]]))
