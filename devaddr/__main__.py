"""`python -m devaddr`."""

import sys

from devaddr.cli import main

sys.exit(main())
