"""Runs the commands of a page of the docs, and compares what they print with what the page shows.

A block marked `sh` must succeed as a whole. In one marked `console`, each line `USER$ COMMAND` is followed by its output.
"""

import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]
# Runs a script as a user, and gives its status and all that it has printed.
Shell = Callable[[str, str], tuple[int, str]]
# These only look, so they are repeated until the jobs have got as far as the page says.
LOOKS = re.compile(r"gpufence (jobs|show|status|logs|usage|nodes|exec)\b")
VARYING = {
    r"-[0-9a-f]{10}\b": "-ID",
    r"\d{4}-\d\d-\d\d [\d:]+ UTC": "TIME",
    r"\b\d{4}-\d\d\b": "MONTH",
    r"\b(\d+[dhms])+\b(?! *\.)": "SPAN",
    # The programs that stand in for the users' do no work.
    r"idle SPAN": "in use",
    r"\b\d+\.\d+ +\d+ +\d+%": "AMOUNTS",
    r" +": " ",
    r" $": "",
}


@dataclass
class Block:
    language: str
    text: str


def blocks(page: str, *languages: str) -> list[Block]:
    found = re.findall(r"^```(\w+)\n(.*?)^```", (PROJECT / page).read_text(), re.S | re.M)
    return [Block(*block) for block in found if block[0] in (languages or ("sh", "console"))]


def steps(block: Block) -> Iterator[tuple[str, str, str | None]]:
    """Each has its user or none, its script, and its output if the page shows that."""
    if block.language == "sh":
        yield "", block.text, None
        return
    parts = re.split(r"^(\w*)\$ (.*)\n", block.text, flags=re.M)[1:]
    yield from zip(parts[::3], parts[1::3], parts[2::3], strict=True)


def matches(shown: str, printed: str) -> bool:
    for pattern, mask in VARYING.items():
        shown, printed = (re.sub(pattern, mask, text, flags=re.M) for text in (shown, printed))
    pattern = re.escape(shown.strip()).replace("\\\n…", "…").replace("…", ".*")
    return bool(re.fullmatch(pattern, printed.strip(), re.S))


def follow(block: Block, shell: Shell, reader: str, patience: float = 60) -> None:
    """A script that begins with sudo is root's. It gets a `sudo` that does nothing, and the reader's name in $USER."""
    for user, script, shown in steps(block):
        user = user or reader
        if script.startswith("sudo "):
            user, script = "root", f'sudo() {{ "$@"; }}; USER={reader}\n{script}'
        deadline = time.monotonic() + patience
        while True:
            status, printed = shell(user, f"set -e; exec 2>&1\n{script}")
            if status == 0 if shown is None else matches(shown, printed):
                break
            may_come = shown is not None and LOOKS.match(script) and time.monotonic() < deadline
            assert may_come, f"{script}\ngave {status}, and printed:\n{printed}\nThe page shows:\n{shown}"
            time.sleep(0.3)
