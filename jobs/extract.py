"""Runs the extract tasks in this process. Equivalent to `anchorcomp job extract`."""

import sys

from anchorcomp.cli.main import main

if __name__ == "__main__":
    main(["job", "extract", *sys.argv[1:]])
