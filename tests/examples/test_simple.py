import re

from support import examples, scripted


def test_the_matrix_product():
    output = examples.run("matrix_product.py")
    assert [float(each) for each in re.findall(r"-?\d+\.", output)[:6]] == [12, 34, 56, -2, -4, -6]
    errors = dict(re.findall(r"(\w+): .* relative error (\S+)", output))
    assert float(errors["f32"]) < 1e-6 < float(errors["q8_0"]) < 0.01 < float(errors["q4_0"]) < 0.1
    assert "mul_mat_add_silu" in output


def test_the_chat(tmp_path):
    output = examples.run("chat.py", scripted.build(tmp_path, "Hi!"), "--temperature", 0, typed="Hello\nAgain\n")
    assert output == "> Hi!\n> Hi!\n> "
