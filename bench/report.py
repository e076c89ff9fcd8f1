"""Rewrites the marked parts of the README and docs/performance.md from bench/results."""

import argparse
import pathlib
import re

from bench import digest, markdown, records
from bench.digest import ROOT
from bench.records import Record

RESULTS = ROOT / "bench" / "results"
PAGES = ROOT / "README.md", ROOT / "docs" / "performance.md"
# What the prose calls the hardware of each results file.
_NAMES = {"h200": "H200", "h100": "H100", "zen3": "Zen 3", "cpu": "Zen 5"}


def load() -> dict[str, Record]:
    return {path.stem: records.read(path) for path in sorted(RESULTS.glob("*.json"))}


def _earlier_rows(results: Record) -> list[str]:
    """Those measured with other kernels than the present ones, or before there were digests."""
    present = {digest.of_kernels(device) for device in ("cpu", "cuda")}
    return [name for name, row in results["workloads"].items() if row.get("kernels") not in present]


def age(file: str, results: Record) -> str:
    """A sentence that says which kernels the figures are from."""
    name = _NAMES.get(file, results["hardware"])
    earlier, rows = len(_earlier_rows(results)), len(results["workloads"])
    if not earlier:
        return f"The {name} figures are from the present kernels."
    if earlier == rows:
        return f"The {name} figures are from earlier kernels than the present ones."
    return (
        f"The {name} figures are from earlier kernels in {earlier} of {rows} rows,"
        " and from the present kernels in the others."
    )


def filled(page: str, files: dict[str, Record]) -> str:
    """A part starts with `<!-- NAME -->`, where NAME is "kernels" or that of a results file."""

    def fill(match: re.Match[str]) -> str:
        part = match[1]
        if part == "kernels":
            text = "\n".join(age(file, results) for file, results in files.items())
        else:
            results = files[part]
            earlier = _earlier_rows(results)
            marked = earlier if len(earlier) < len(results["workloads"]) else []
            text = f"{age(part, results)}\n{markdown.tables(results, marked)}"
        return f"<!-- {part} -->\n{text}\n<!-- end -->"

    return re.sub(r"<!-- (\w+) -->.*?<!-- end -->", fill, page, flags=re.DOTALL)


def _merge(piece: Record) -> None:
    for file, results in load().items():
        if results["hardware"] == piece["hardware"]:
            records.write(RESULTS / f"{file}.json", records.merged(results, piece))
            return
    raise ValueError(
        f"No results file is from {piece['hardware']}. Copy this one to bench/results/NAME.json, "
        "and put <!-- NAME --> and <!-- end --> in docs/performance.md."
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    parser.add_argument(
        "--merge",
        nargs="+",
        default=[],
        type=pathlib.Path,
        metavar="FILE",
        help="first add these runs to the results file of their hardware",
    )
    parser.add_argument("--no-chart", action="store_true", help="do without matplotlib")
    arguments = parser.parse_args()
    for path in arguments.merge:
        try:
            _merge(records.read(path))
        except (OSError, ValueError) as error:
            parser.error(f"{path}: {error}")
    files = load()
    for page in PAGES:
        page.write_text(filled(page.read_text(), files))
    if not arguments.no_chart:
        from bench import chart

        chart.draw(files, ROOT / "docs" / "performance.png")


if __name__ == "__main__":
    main()
