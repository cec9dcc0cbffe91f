"""`python -m txi_backend` is the `txi` command."""

from txi_backend.cli import main

if __name__ == "__main__":
    main()
