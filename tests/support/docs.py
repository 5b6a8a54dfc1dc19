"""The Python examples in the README and the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = {
    path.relative_to(ROOT).as_posix(): blocks
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
    if (blocks := re.findall(r"```python\n(.*?)```", path.read_text("utf-8"), re.DOTALL))
}


def run(page, replacements=()):
    """Runs a page's examples in order, as one script, and gives its variables."""
    source, names = "\n".join(EXAMPLES[page]), {"__name__": "__main__"}
    for old, new in dict(replacements).items():
        assert old in source
        source = source.replace(old, new)
    exec(compile(source, page, "exec"), names)
    return names
