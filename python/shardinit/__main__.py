"""`python -m shardinit`, which is the command `shardinit`."""

import sys

from shardinit._command import main

if __name__ == "__main__":
    sys.exit(main())
