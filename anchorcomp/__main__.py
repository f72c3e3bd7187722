"""`python -m anchorcomp`."""

from anchorcomp.cli.main import main

if __name__ == "__main__":
    main()
