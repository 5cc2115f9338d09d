"""`gemma3n convert`, as a script: python scripts/convert.py demo demo-folder"""

import sys

from gemma3n.api.cli import main

if __name__ == "__main__":
    sys.exit(main(["convert", *sys.argv[1:]]))
