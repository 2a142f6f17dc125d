import re

from scripts.generate_reference import PAGE, rewrite
from tests.support.server import ROOT
from trireme.text.parsers import formats


def test_the_reference_page_is_current():
    assert PAGE.read_text() == rewrite(PAGE.read_text()), "run: scripts/setup python scripts/generate_reference.py"


def test_every_format_is_listed():
    names = formats.TOOL_FORMATS | formats.TOOL_ALIASES | formats.REASONING_FORMATS | formats.REASONING_ALIASES
    page = (ROOT / "docs/agents.md").read_text()
    assert [name for name in names if f"`{name}`" not in page] == []


def test_links_lead_to_files():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
