"""Runs the train tasks in this process. Equivalent to `anchorcomp job train`."""

import sys

from anchorcomp.cli.main import main

if __name__ == "__main__":
    main(["job", "train", *sys.argv[1:]])
