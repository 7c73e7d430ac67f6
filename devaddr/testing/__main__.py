"""`python -m devaddr.testing` is `devaddr conformance`."""

import sys

from devaddr.cli import main

sys.exit(main(["conformance", *sys.argv[1:]]))
