"""Runs the evaluate tasks in this process. Equivalent to `anchorcomp job evaluate`."""

import sys

from anchorcomp.cli.main import main

if __name__ == "__main__":
    main(["job", "evaluate", *sys.argv[1:]])
