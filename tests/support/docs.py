"""The Python examples and the links in the README and the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGES = sorted(path.relative_to(ROOT).as_posix() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
EXAMPLES = {
    page: blocks
    for page in PAGES
    if (blocks := re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL))
}


def run(page, replacements=()):
    """Runs a page's examples in order, as one script, and gives its variables."""
    source, names = "\n".join(EXAMPLES[page]), {"__name__": "__main__"}
    for old, new in dict(replacements).items():
        assert old in source
        source = source.replace(old, new)
    exec(compile(source, page, "exec"), names)
    return names


def prose(path):
    """A page's text without its code blocks."""
    return re.sub(r"```.*?```", "", path.read_text("utf-8"), flags=re.DOTALL)


def anchors(path):
    """The anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(path):
    """A page's relative links whose file or heading does not exist."""
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(path))):
        file, _, anchor = link.partition("#")
        target = path.parent / file if file else path
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken
