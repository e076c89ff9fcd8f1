"""Rewrites the figures and pictures of the README and the manual from bench/results."""

import argparse
import pathlib

from bench import parts, published, raw, records
from bench.digest import ROOT
from bench.records import Record

PAGES = ROOT / "README.md", ROOT / "docs" / "performance.md", ROOT / "docs" / "gpu.md"
PICTURES = ROOT / "docs" / "summary.png", ROOT / "docs" / "batch-size.png"


def _merge(piece: Record) -> None:
    for name, row in piece.get("workloads", {}).items():
        if not records.peer_ratios(row):
            raise ValueError(f"No peer ran in the row {name!r}, so it has no ratio to publish")
    for file, machine in published.load().machines.items():
        if machine.results["hardware"] == piece["hardware"]:
            records.write(records.RESULTS / f"{file}.json", records.merged(machine.results, piece))
            return
    raise ValueError(
        f"No results file is from {piece['hardware']}. Copy this one to bench/results/NAME.json, "
        "and give docs/performance.md the parts `headlines NAME` and `losses NAME`."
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
    parser.add_argument(
        "--show", type=pathlib.Path, metavar="FILE", help="only print every row of a results file"
    )
    arguments = parser.parse_args()
    if arguments.show:
        shown = records.read(arguments.show) if arguments.show.is_file() else {}
        if "workloads" not in shown:
            parser.error(f"{arguments.show} is not a file of timed workloads")
        print(raw.tables(shown))
        return
    for path in arguments.merge:
        try:
            _merge(records.read(path))
        except (OSError, ValueError) as error:
            parser.error(f"{path}: {error}")
    results = published.load()
    for page in PAGES:
        page.write_text(parts.filled(page.read_text(), results))
    if not arguments.no_chart:
        from bench import chart

        summary, batch_size = PICTURES
        machine = results.machines[published.PICTURED]
        chart.draw_summary(machine, summary)
        chart.draw_sweep(machine, batch_size)


if __name__ == "__main__":
    main()
