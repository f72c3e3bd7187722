"""Submits the report stage. Equivalent to `anchorcomp report`."""

import sys

from anchorcomp.cli.main import main

if __name__ == "__main__":
    main(["report", *sys.argv[1:]])
