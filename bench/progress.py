"""How a job of `make gpu-check` notes the rows or tests that it has begun and finished.

Each note is a line of a file in the folder that JAXLP_PROGRESS names. Without that variable,
nothing is noted. A job reports a failure by printing a line that starts with `FAILED`.
"""

import os
import pathlib

VARIABLE = "JAXLP_PROGRESS"
BEGUN, FINISHED, FINISHED_EARLIER = "begun", "finished", "finished-earlier"


def note(file: str, name: str) -> None:
    if folder := os.environ.get(VARIABLE):
        with pathlib.Path(folder, file).open("a") as notes:
            notes.write(f"{name}\n")


def read(folder: pathlib.Path, file: str) -> list[str]:
    """The whole lines, since the job may be writing one."""
    path = folder / file
    return path.read_text().split("\n")[:-1] if path.exists() else []


def finished_earlier() -> set[str]:
    """What an earlier call did, and this one leaves out."""
    folder = os.environ.get(VARIABLE)
    return set(read(pathlib.Path(folder), FINISHED_EARLIER)) if folder else set()
