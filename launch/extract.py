"""Submits the extract stage. Equivalent to `anchorcomp extract`."""

import sys

from anchorcomp.cli.main import main

if __name__ == "__main__":
    main(["extract", *sys.argv[1:]])
