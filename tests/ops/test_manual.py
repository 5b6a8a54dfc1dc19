import re
from pathlib import Path

import ggjit as gg

DOCS = Path(__file__).parents[2] / "docs"
MANUAL = (DOCS / "tensors.md").read_text("utf-8")


def test_every_public_op_is_mentioned():
    public = {name for name in gg.__all__ if name in gg.ops.__all__} - {"Tensor"}
    both = MANUAL + (DOCS / "ops.md").read_text("utf-8") + (DOCS / "numpy.md").read_text("utf-8")
    assert not {name for name in public if not re.search(rf"[`.]{name}[`(]", both)}
