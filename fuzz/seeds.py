"""seeds.py TARGET FOLDER writes first inputs to FOLDER/corpus, and the parser's words to FOLDER/dictionary."""

import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CORPUS = Path(os.environ.get("CLOAKROOM_CORPUS", ROOT.parent / "shared" / "corpus"))
EDITS = ["", "\0\x14\1\1A", "\0\x40\0\1/", "\x7f\x7f\x10\0"]


def envelope() -> Iterator[str]:
    key = {"keyMaterialType": "PKMT1", "masterKeyID": "cloakroom/$/1", "wrappedDEK": "A" * 80}
    yield json.dumps({"format": "csv", "key": json.dumps(key), "descriptor": None})
    yield "\1\2\0\0\0{}"
    yield from (kind + edit for kind in "12" for edit in EDITS)


def descriptor() -> Iterator[str]:
    yield (ROOT / "fuzz/seeds/descriptor.json").read_text()
    yield f"cloakroom/1/$/1/{'0' * 64}/{'A' * 60}"
    yield from (kind + edit for kind in "1234" for edit in EDITS)


def sql() -> Iterator[str]:
    """The statements of the manual and of the policy cases."""
    for page in sorted(ROOT.glob("docs/*.md")):
        for block in re.findall(r"```sql\n(.*?)```", page.read_text(), re.DOTALL):
            yield from block.split(";")
        yield from re.findall(r"`([A-Z]{4,} [^`]+)`", page.read_text())
    for cases in sorted(ROOT.glob("tests/gateway/cases/*.slt")):
        yield from re.findall(r"^[A-Z]{4,} .*", cases.read_text(), re.MULTILINE)


def xacml() -> Iterator[str]:
    """One case of our own, and a fifth of the conformance cases if the corpus is there."""
    yield (ROOT / "fuzz/seeds/xacml.txt").read_text()
    for policy in sorted(CORPUS.glob("xacml/**/*Policy.xml"))[::5]:
        request = Path(str(policy).replace("Policy.xml", "Request.xml").replace("/policies/", "/requests/"))
        if request.exists():
            pair = "|".join(path.read_text(errors="replace") for path in [policy, request])
            yield re.sub(r"\s+", " ", re.sub(r"<Description>.*?</Description>", "", pair, flags=re.DOTALL))


def tokens() -> Iterator[str]:
    values = [
        "900-12-3456|Zoë 测试|7|",
        "4111 1111 1111 1111|DE89370400440532013000|ana@example.org|123e4567-e89b-12d3-a456-426614174000",
        "42|-1",
        "12.5000",
        "1990-05-06",
        "2024-02-29T12:00:00.123",
    ]
    yield from (letter + value for letter in "abcdefghijklmnopqrst" for value in values)


TARGETS = {
    "envelope": (envelope, "formats/src/encryption/*.rs"),
    "descriptor": (descriptor, "tokens/src/scheme.rs"),
    "sql": (sql, "src/sql/*/parse.rs"),
    "xacml": (xacml, "policies/src/xacml/*.rs"),
    "tokens": (tokens, "tokens/src/text/*.rs"),
}


def main(target: str, folder: Path) -> None:
    seeds, sources = TARGETS[target]
    (folder / "corpus").mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds()):
        (folder / "corpus" / f"seed-{number}").write_text(seed)
    source = "".join(path.read_text() for path in ROOT.glob(sources))
    words = set(re.findall(r'"[\w:./#@ -]{2,60}"', source, re.ASCII))
    (folder / "dictionary").write_text("\n".join(sorted(words)) + "\n")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
