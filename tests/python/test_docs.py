"""The manual's links lead somewhere, and the tests that it cites exist."""

import re
from collections import Counter
from urllib.parse import unquote, urlsplit

import pytest
from conftest import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def prose(text):
    return re.sub(r"^ *```.*?^ *```", "", text, flags=re.MULTILINE | re.DOTALL)


def links(text):
    text = re.sub(r"`[^`]*`", "", prose(text))
    patterns = [r"\]\(([^)\s]+)", r"^\[[^]]+\]: *(\S+)", r'\b(?:href|src)="([^"]+)"']
    return [link for pattern in patterns for link in re.findall(pattern, text, re.MULTILINE)]


def anchors(text):
    """As GitHub makes them from headings."""
    seen = Counter()
    for heading in re.findall(r"^#+ +(.+?) *$", prose(text), re.MULTILINE):
        words = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", heading).lower()
        anchor = re.sub(r"[^\w -]", "", words).replace(" ", "-")
        yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
        seen[anchor] += 1


def broken_links(page, root):
    def resolves(link):
        target = (page.parent / unquote(link.path)).resolve() if link.path else page
        if not (target.exists() and target.is_relative_to(root)):
            return False
        return not link.fragment or (target.suffix == ".md" and link.fragment in anchors(target.read_text()))

    return [link for link in links(page.read_text()) if not urlsplit(link).scheme and not resolves(urlsplit(link))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_and_anchor_resolves(page):
    assert broken_links(page, ROOT) == []


def test_a_broken_link_is_noticed(tmp_path):
    good = ["#what-scan-finds", "page.md#what-scan-finds-1", "https://example.org/none"]
    bad = ["none.md", "#comment", "page.md#What-scan-finds", ".."]
    page = tmp_path.resolve() / "page.md"
    text = "# What `scan` finds?\n" * 2 + "```sh\n# comment\n[a](code)\n```\n`[b](code)`\n"
    page.write_text(text + " ".join(f"[`a` link]({link})" for link in good + bad))
    assert broken_links(page, page.parent) == bad


def test_the_tests_that_the_threats_cite_exist():
    sources = [*ROOT.glob("tests/python/*.py"), *ROOT.glob("*/tests/**/*.rs")]
    defined = {name for path in sources for name in re.findall(r"\b(?:def|fn) (\w+)", path.read_text())}
    defined |= {path.name for path in ROOT.glob("tests/gateway/cases/*.slt")}
    rows = [line for line in (ROOT / "docs/security.md").read_text().splitlines() if line.startswith("|")]
    cited = {name for row in rows for name in re.findall(r"`([^`]+)`", row.split("|")[-2])}
    assert cited
    assert cited - defined == set()
