"""Prints the tables of docs/solvers.md. OMP_NUM_THREADS sets the number of threads."""

from pathlib import Path

from bench.common.timing import create_data_parser, print_table
from bench.solvers import batches, shapes, wide

TABLES = "multinomial", "lasso", "shapes", "wide"


def main() -> None:
    parser = create_data_parser(__doc__)
    parser.add_argument("tables", nargs="*", choices=TABLES, help="by default all")
    parser.add_argument("--cache", type=Path, help="a file that caches the features between runs")
    arguments = parser.parse_args()
    tables = arguments.tables or TABLES
    if "multinomial" in tables:
        print_table(batches.measure_multinomials(arguments.data, arguments.cache))
    if "lasso" in tables:
        print_table(batches.measure_lassos(arguments.data))
    if "shapes" in tables:
        print_table([shapes.measure_shape(*shape) for shape in shapes.SHAPES])
    if "wide" in tables:  # last, since it changes malloc's settings
        print_table(wide.measure_solvers(arguments.data))


if __name__ == "__main__":
    main()
