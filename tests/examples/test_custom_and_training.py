import re

from support import examples


def test_the_custom_ops():
    output = examples.run("custom_op.py")
    assert "custom_mul_map_custom" in output  # all are one kernel
    assert float(re.search(r"difference from NumPy: (\S+)", output)[1]) < 1e-5
    assert "gradient: [ 0.75 -0.25 -0.25 -0.25]" in output
    assert "index 4 is out of range" in output


def test_the_network_learns():
    output = examples.run("train.py")
    losses = [float(each) for each in re.findall(r"loss (\S+)", output)]
    assert losses[-1] < 0.05 < 1 < losses[0]
    assert float(re.search(r"held-out accuracy: (\S+)%", output)[1]) > 97
