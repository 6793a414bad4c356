"""CoOp's command line. The same as `atprompt train`."""

import sys

from atprompt.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
