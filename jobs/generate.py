"""Runs the generate tasks in this process. Equivalent to `anchorcomp job generate`."""

import sys

from anchorcomp.cli.main import main

if __name__ == "__main__":
    main(["job", "generate", *sys.argv[1:]])
