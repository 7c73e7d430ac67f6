"""The benchmarks for maintainers. The runner and the options are those of `devaddr bench`."""

import sys

from devaddr import cli
from devaddr.cli import bench

SUITES = {
    "shapes": "shapes",
    "sweep": "sweep",
    "sharing": "sharing",
    "scaling": "scaling",
    "async": "async_copies",
    "dumps": "dumps",
}


def main(argv=None):
    parser = cli.Parser(prog="python tests/benchmarks", description=__doc__)
    cli.configure(parser, bench, suites=SUITES)
    return cli.execute(parser, argv)


if __name__ == "__main__":
    sys.exit(main())
