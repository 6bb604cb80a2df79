"""python -m optest.plugin REPORT.json PAGE.html"""

import argparse
from pathlib import Path

from .report.files import read_report, write_report


def main() -> None:
    parser = argparse.ArgumentParser("python -m optest.plugin", description="Make a page of a JSON report.")
    parser.add_argument("report", type=Path, help="a .json file that --optest-report wrote")
    parser.add_argument("page", type=Path, help="the .html file to write")
    arguments = parser.parse_args()
    if arguments.page.suffix.lower() != ".html":
        parser.error(f"The page's name must end in .html, and {str(arguments.page)!r} does not.")
    try:
        write_report(read_report(arguments.report), arguments.page)
    except (OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
