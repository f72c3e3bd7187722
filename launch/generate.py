"""Submits the generate stage. Equivalent to `anchorcomp generate`."""

import sys

from anchorcomp.cli.main import main

if __name__ == "__main__":
    main(["generate", *sys.argv[1:]])
