"""`python -m persist` is the `persist` command."""

from persist.cli import main

if __name__ == "__main__":
    main()
