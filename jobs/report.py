"""Runs the report tasks in this process. Equivalent to `anchorcomp job report`."""

import sys

from anchorcomp.cli.main import main

if __name__ == "__main__":
    main(["job", "report", *sys.argv[1:]])
