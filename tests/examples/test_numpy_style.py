import re
import runpy
from types import SimpleNamespace

import numpy as np
import pytest
from support import examples

import ggjit as gg

pytestmark = pytest.mark.exhaustive


@pytest.mark.slow
def test_the_twins_print_the_same():
    theirs, ours = examples.run("numpy_twin.py").splitlines()
    assert ours == f"ggjit.{theirs}"


def test_the_vision_transformer_learns():
    assert float(re.search(r"accuracy: (.*)%", examples.run("vit.py"))[1]) > 95


def test_its_network_has_torchs_loss_and_gradients(monkeypatch):
    torch = pytest.importorskip("torch")
    functional, vit = torch.nn.functional, runpy.run_path(str(examples.FOLDER / "vit.py"))
    gg.manual_seed(0)
    ours, (images, labels) = vit["initial"](), vit["stripes"](32, "cpu")
    loss = gg.cross_entropy_loss(vit["network"](ours, images), labels)
    gradients = gg.grad(loss, ours)

    def layer_norm(x, weight, bias):
        return functional.layer_norm(x, weight.shape, weight, bias)

    as_torch = SimpleNamespace(cat=torch.cat, layer_norm=layer_norm, gelu_erf=functional.gelu)
    monkeypatch.setitem(vit["network"].__globals__, "gg", as_torch)
    theirs = gg.tree_map(lambda x: torch.from_dlpack(x).requires_grad_(), ours)
    expected = functional.cross_entropy(
        vit["network"](theirs, torch.from_dlpack(images)), torch.tensor(labels.tolist())
    )
    expected.backward()
    assert float(loss) == pytest.approx(expected.item(), rel=1e-5)
    gg.tree_map(lambda found, x: np.testing.assert_allclose(found.numpy(), x.grad, 1e-3, 1e-5), gradients, theirs)
