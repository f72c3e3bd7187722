"""Submits the train stage. Equivalent to `anchorcomp train`."""

import sys

from anchorcomp.cli.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
