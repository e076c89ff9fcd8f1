"""The generated parts of the pages. One lies between `<!-- PART [FILE] -->` and `<!-- end -->`."""

import functools
import re
from collections.abc import Callable, Iterable

from bench import markdown, raw, records
from bench.published import (
    BESIDE,
    EXACT,
    FEWER_SAMPLES,
    IN_SUMMARY,
    MANY_TABLES,
    QUANTIZED,
    SAMPLED,
    TABLE_SETS,
    Machine,
    Published,
)

# Runs differ by about this factor, so a smaller lead is a tie.
_TIE = 1.15
_SUMMARY_FILES = "icelake", "zen5", "zen3", "h100", "h200"
_SUMMARY_TOKENS = 16384
_SWEEP_SCRATCH = "jaxlp", "JAX", "JAX with lax.map"


def age(machine: Machine) -> str:
    """A sentence that says which code the figures are from."""
    earlier, rows = len(machine.earlier_rows()), len(machine.rows)
    if not earlier:
        return f"The {machine.name} figures are from the present code."
    if earlier == rows:
        return (
            f"The {machine.name} figures are from earlier code, and have not been measured again."
        )
    return (
        f"The {machine.name} figures are from earlier code in {earlier} of {rows} rows,"
        " and from the present code in the others."
    )


def _marks(machine: Machine) -> dict[str, str]:
    """What follows each row's name or figure. Where all rows are earlier, `age` says enough."""
    earlier = machine.earlier_rows()
    marked = earlier if len(earlier) < len(machine.rows) else []
    return {name: " (earlier code)" if name in marked else "" for name in machine.rows}


def _summary_column(machine: Machine) -> list[str]:
    marks = _marks(machine)
    cells = {}
    for kind, name in machine.headlines().items():
        _, ratio = records.fastest_peer(machine.rows[name])
        cells[kind] = f"{ratio:.1f}x{marks[name]}"
    return [cells.get(kind, "not measured") for kind in IN_SUMMARY]


def _summary(published: Published) -> str:
    machines = [each for file, each in published.machines.items() if file in _SUMMARY_FILES]
    header = ["Work", *(machine.title() for machine in machines)]
    lines = list(zip(IN_SUMMARY, *map(_summary_column, machines), strict=True))
    return markdown.table(header, lines) + "\n\n" + "\n".join(map(age, machines))


def _memory(machine: Machine) -> str:
    sizes = machine.sweep_scratch()[_SUMMARY_TOKENS]
    ours, plain, mapped = (markdown.mebibytes(sizes[name]) for name in _SWEEP_SCRATCH)
    return (
        f"Compiled for the {machine.name} with {_SUMMARY_TOKENS} tokens and GPT-2's head, the"
        f" linear loss and its gradients\nneed {ours} MiB of scratch memory. Plain JAX needs"
        f" {plain} MiB, and a `lax.map` over chunks needs {mapped} MiB."
    )


def _headlines(machine: Machine) -> str:
    marks = _marks(machine)
    lines = []
    for name in machine.headlines().values():
        row = machine.rows[name]
        peer, ratio = records.fastest_peer(row)
        ours, theirs = row["contenders"]["jaxlp"], row["contenders"][peer]
        times = [markdown.milliseconds(ours["seconds"]), f"{ratio:.2f}"]
        scratch = " / ".join(markdown.mebibytes(each["scratch_bytes"]) for each in (ours, theirs))
        errors = " / ".join(markdown.error(each["error"]) for each in (ours, theirs))
        lines.append([name + marks[name], peer, *times, scratch, errors])
    header = "Workload", "Fastest peer", "jaxlp, ms", "Ratio", "Scratch, MiB", "Error"
    paragraphs = (
        f"{raw.conditions(machine.results)}\n{age(machine)}",
        markdown.table(header, lines, text_columns=2),
        raw.absent_peers(machine.results),
    )
    return "\n\n".join(filter(None, paragraphs))


def _losses(machine: Machine) -> str:
    """Of all the rows, and not only the headlines."""
    marks = _marks(machine)
    lines = []
    rows = {name: row for name, row in machine.rows.items() if not name.startswith(SAMPLED)}
    for name, row in rows.items():
        peer, ratio = records.fastest_peer(row)
        if ratio < _TIE:
            lines.append([name + marks[name], peer, f"{ratio:.2f}"])
    count = (
        f"On the {machine.name}, the ratio is below {_TIE} in {len(lines)} of the"
        f" {len(rows)} measured rows."
    )
    header = "Workload", "Fastest peer", "Ratio"
    return f"{count}\n\n{markdown.table(header, lines, text_columns=2)}" if lines else count


def _sampled(machine: Machine) -> str:
    marks = _marks(machine)
    lines = []
    for name in (name for name in machine.rows if name.startswith(SAMPLED)):
        found = machine.rows[name]["contenders"]
        peer, _ = records.fastest_peer(machine.rows[name])
        labels = {peer: f"exact, by {peer}", EXACT: "exact", "jaxlp": "256", FEWER_SAMPLES: "64"}
        for contender, label in labels.items():
            own = found[contender]
            ratios = (f"{found[other]['seconds'] / own['seconds']:.2f}" for other in (EXACT, peer))
            figures = markdown.milliseconds(own["seconds"]), *ratios
            costs = markdown.mebibytes(own["scratch_bytes"]), markdown.error(own["error"])
            lines.append([name + marks[name] if contender == peer else "", label, *figures, *costs])
    header = (
        "Workload",
        "Samples",
        "ms",
        "Over exact jaxlp",
        "Over the peer",
        "Scratch, MiB",
        "Error",
    )
    return markdown.table(header, lines, text_columns=2)


def _with_second_ratio(beside_each: Iterable[tuple[str, str]], machine: Machine) -> str:
    marks = _marks(machine)
    lines = []
    for start, other in beside_each:
        for name in (name for name in machine.rows if name.startswith(start)):
            row = machine.rows[name]
            peer, ratio = records.fastest_peer(row)
            time = markdown.milliseconds(row["contenders"]["jaxlp"]["seconds"])
            second = records.ratios(row).get(other)
            beside = [other, f"{second:.2f}"] if second else ["", ""]
            lines.append([name + marks[name], peer, beside[0], time, f"{ratio:.2f}", beside[1]])
    header = "Workload", "Fastest peer", "Beside", "jaxlp, ms", "Ratio", "Ratio to that"
    return markdown.table(header, lines, text_columns=3)


def _compiling(machine: Machine) -> str:
    marks = _marks(machine)
    lines = []
    for name in (name for name in machine.rows if name.startswith(MANY_TABLES)):
        peer, ratio = records.fastest_peer(machine.rows[name])
        ours = machine.rows[name]["contenders"]["jaxlp"]
        time, compiling = markdown.milliseconds(ours["seconds"]), f"{ours['compile_seconds']:.1f}"
        lines.append([name + marks[name], peer, time, f"{ratio:.2f}", compiling])
    header = "Workload", "Fastest peer", "jaxlp, ms", "Ratio", "jaxlp compiles in, s"
    return markdown.table(header, lines, text_columns=2)


def _sweep(machine: Machine) -> str:
    rows = machine.sweep_times()
    lines = []
    for tokens, sizes in machine.sweep_scratch().items():
        times = ["not timed", ""]
        if tokens in rows:
            _, ratio = records.fastest_peer(rows[tokens])
            seconds = rows[tokens]["contenders"]["jaxlp"]["seconds"]
            times = [markdown.milliseconds(seconds), f"{ratio:.2f}"]
        scratch = [markdown.mebibytes(sizes[name]) for name in _SWEEP_SCRATCH]
        lines.append([str(tokens), *times, *scratch])
    header = ["Tokens", "jaxlp, ms", "Ratio", *(f"{name}, MiB" for name in _SWEEP_SCRATCH)]
    return markdown.table(header, lines, text_columns=0)


def _batches(machine: Machine) -> str:
    lines = []
    for tokens, row in machine.sweep_times().items():
        peer, ratio = records.fastest_peer(row)
        ratios = records.peer_ratios(row)
        tokamax = min(ratios[name] for name in ratios if name.startswith("Tokamax"))
        time = markdown.milliseconds(row["contenders"]["jaxlp"]["seconds"])
        lines.append([str(tokens), peer, time, f"{ratio:.2f}", f"{tokamax:.2f}"])
    header = "Tokens", "Fastest peer", "jaxlp, ms", "Ratio", "Ratio to Tokamax"
    return markdown.table(header, lines, text_columns=2)


def _larger(published: Published) -> str:
    """The compiled cases in which plain JAX takes less scratch."""
    lines, versions = [], []
    for target, found in published.scratch.items():
        versions.append(f"The `{target}` cases were compiled with {raw.versions(found)}.")
        for name, sizes in found["cases"].items():
            if sizes["JAX"] < sizes["jaxlp"]:
                lines.append(
                    [name, target, *map(markdown.mebibytes, (sizes["jaxlp"], sizes["JAX"]))]
                )
    header = "Case", "Compiled for", "jaxlp, MiB", "Plain JAX, MiB"
    return markdown.table(header, lines, text_columns=2) + "\n\n" + "\n".join(versions)


def _ages(published: Published) -> str:
    return "\n".join(map(age, published.machines.values()))


_OF_ALL: dict[str, Callable[[Published], str]] = {
    "kernels": _ages,
    "summary": _summary,
    "larger": _larger,
}
_OF_ONE: dict[str, Callable[[Machine], str]] = {
    "batches": _batches,
    "compiling": _compiling,
    "generating": functools.partial(_with_second_ratio, BESIDE.items()),
    "headlines": _headlines,
    "losses": _losses,
    "memory": _memory,
    "quantized": functools.partial(_with_second_ratio, QUANTIZED.items()),
    "sampled": _sampled,
    "sweep": _sweep,
    "tables": functools.partial(_with_second_ratio, TABLE_SETS),
}


def filled(page: str, published: Published) -> str:
    def fill(match: re.Match[str]) -> str:
        opening, part, file = match.groups()
        text = _OF_ONE[part](published.machines[file]) if file else _OF_ALL[part](published)
        return f"{opening}\n\n{text}\n\n<!-- end -->"

    return re.sub(r"(<!-- (\w+)(?: (\S+))? -->).*?<!-- end -->", fill, page, flags=re.DOTALL)
