"""Submits all stages. Equivalent to `anchorcomp all`."""

import sys

from anchorcomp.cli.main import main

if __name__ == "__main__":
    main(["all", *sys.argv[1:]])
