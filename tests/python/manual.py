"""Reads the manual's pages. As a program, it writes docs/cli.md: `python3 tests/python/manual.py BINARY`."""

import os
import re
import subprocess
import sys
from pathlib import Path

DOCS = Path(__file__).resolve().parents[2] / "docs"

CLI_OPENING = """\
# Command reference

The `--help` of every command. Results go to standard output, and progress, notes and errors to standard error.
A command exits with 0 when it succeeds, 1 when it fails, and 2 when its arguments are wrong.

For completion with the Tab key, put `source <(cloakroom completions bash)` in `~/.bashrc`.
[`completions`](#cloakroom-completions) lists the other shells.

This page is generated, by `python3 tests/python/manual.py "$(command -v cloakroom)"`.
"""


def blocks(page, *languages):
    """The language and the text of each fenced block, in order."""
    found = re.findall(r"^```(\w*)\n(.*?)^```$", page, re.MULTILINE | re.DOTALL)
    return [(language, text) for language, text in found if language in languages]


def helps(binary, *words):
    """The help of a command and of all below it, by the words that name them."""
    # Help wraps at the terminal's width, and shows the values of variables.
    environment = {"PATH": os.environ["PATH"], "COLUMNS": "110"}
    done = subprocess.run(
        ["cloakroom", *words, "--help"], executable=binary, env=environment, input="", capture_output=True, text=True
    )
    done.check_returncode()
    found = {words: "".join(line.rstrip() + "\n" for line in done.stdout.splitlines())}
    for name in subcommands(found[words]):
        found |= helps(binary, *words, name)
    return found


def subcommands(help_text):
    listing = help_text.partition("\nCommands:\n")[2].partition("\n\n")[0]
    return [name for name in re.findall(r"^  (\S+)", listing, re.MULTILINE) if name != "help"]


def cli_page(helps):
    contents = ", ".join(f"[{name}](#cloakroom-{name})" for name in subcommands(helps[()]))
    sections = [
        f"{'###' if len(words) > 1 else '##'} {' '.join(['cloakroom', *words])}\n\n```text\n{text}```\n"
        for words, text in helps.items()
    ]
    return "\n".join([CLI_OPENING, f"{contents}\n", *sections])


if __name__ == "__main__":
    [binary] = sys.argv[1:]
    (DOCS / "cli.md").write_text(cli_page(helps(binary)))
