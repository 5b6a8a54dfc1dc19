import pytest
from support import variants
from support.variants import IDS

import ggjit as gg
from ggjit import convert


@pytest.mark.exhaustive
@pytest.mark.slow
def test_the_prediction_layer_is_kept_and_drafts(tmp_path):
    shapes = variants.reference("glm4moe")["shapes"]
    extra = {name.replace(".1.", ".2.", 1): shape for name, shape in shapes.items() if ".layers.1." in name}
    extra |= {f"model.layers.2.{name}.weight": [64] for name in ("enorm", "hnorm", "shared_head.norm")}
    folder = variants.build(
        tmp_path / "model", "glm4moe", shapes | extra | {"model.layers.2.eh_proj.weight": [64, 128]}
    )
    path, replies = convert(folder, tmp_path / "model.gguf"), []
    assert gg.GGUF(path).metadata["glm4moe.nextn_predict_layers"] == 1
    for draft in ("mtp", None):  # the first is refused for a model without the layer
        with gg.load(path, device="cpu", threads=1, draft=draft) as model:
            replies.append(model.generate(IDS[:9], max_tokens=12, temperature=0).tokens)
    assert replies[0] == replies[1]
