"""Submits the evaluate stage. Equivalent to `anchorcomp evaluate`."""

import sys

from anchorcomp.cli.main import main

if __name__ == "__main__":
    main(["evaluate", *sys.argv[1:]])
