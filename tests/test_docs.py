import re
from dataclasses import fields
from pathlib import Path

import pytest

from l1sel.options import Options

ROOT = Path(__file__).parent.parent

# The other pages show fragments that need the reader's own files or cluster.
PAGES = ["guide", "compress", "repair", "pruners", "unused", "baselines", "theory", "solvers"]


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in PAGES)])
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert examples
    exec("\n".join(examples), {})


def test_every_link_leads_to_a_page_and_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
        return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

    broken = []
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, path, anchor))
    assert not broken


def test_the_readme_lists_every_page():
    table = (ROOT / "README.md").read_text("utf-8").partition("## Documentation")[2]
    assert [page.name for page in ROOT.glob("docs/*.md") if f"/{page.name})" not in table] == []


def test_the_api_page_has_every_option():
    rows = re.findall(r"^\| (.*?) \|", (ROOT / "docs/api.md").read_text("utf-8"), re.MULTILINE)
    named = re.findall(r"`(\w+)`", " ".join(rows[rows.index("Options") : rows.index("Attribute")]))
    assert sorted(named) == sorted(each.name for each in fields(Options))
