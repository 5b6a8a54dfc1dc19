import pytest

from ggjit.errors import NotFoundError
from ggjit.weights.file_choice import choose_gguf

SIDE_FILES = "dflash-m-Q4_K_M dspark-m-Q4_K_M eagle3-m-Q4_K_M mtp-m-Q4_K_M MTP/a-mtp-Q4_K_M mmproj-Q4_K_M ._m-Q4_K_M"


def choose(stems, tag):
    return [name.removesuffix(".gguf") for name in choose_gguf([f"{stem}.gguf" for stem in stems.split()], "o/n", tag)]


@pytest.mark.parametrize(
    ("stems", "tag", "chosen"),
    [
        ("m-Q8_0 m-Q4_0 m-Q4_K_M", None, "m-Q4_K_M"),
        ("m-Q8_0 m-Q4_0 m-F16", None, "m-Q8_0"),
        ("m-Q6_K m-Q5_0", None, "m-Q5_0"),
        (f"{SIDE_FILES} imatrix_unsloth m-imatrix z-Q5_0", None, "z-Q5_0"),
        ("Qwen-MTP-Q4_K_M Qwen-MTP-Q2_K", None, "Qwen-MTP-Q4_K_M"),
        ("m-imatrix m-imatrix-Q2_K", None, "m-imatrix-Q2_K"),
        ("m-Q4_0_4_8 m.q4_0", "Q4_0", "m.q4_0"),
        ("m-BF16 m-F16", "f16", "m-F16"),
        ("m-BF16 m_fp16", "F16", "m_fp16"),
        ("m-IQ4_XS m-Q4_K_M-imat", "Q4_K_M", "m-Q4_K_M-imat"),
        ("m-Q4_K_M-imat m-Q4_K_M", "Q4_K_M", "m-Q4_K_M"),
        ("m-I-Mini m-Mini", "Mini", "m-Mini"),
        ("m-I-Mini m-Mini", "I-Mini", "m-I-Mini"),
        ("m-UD-Q4_K_XL", "Q4_K_XL", "m-UD-Q4_K_XL"),
        ("small-Q4_0 large-Q4_0", "Q4_0", "large-Q4_0"),
        ("small-Q4_0 large-Q4_0", "small-Q4_0", "small-Q4_0"),
        ("Q2_K/model Q6_K/model", "Q6_K", "Q6_K/model"),
        ("a/m m", "m.gguf", "m"),
        ("a/m n", "m.gguf", "a/m"),
        ("mtp-m-Q8_0 m-Q8_0", "mtp-m-Q8_0.gguf", "mtp-m-Q8_0"),
        ("Q/m-Q6_K-00002-of-00002 Q/m-Q6_K-00001-of-00002", "Q6_K", "Q/m-Q6_K-00001-of-00002 Q/m-Q6_K-00002-of-00002"),
        ("m-00002-of-00002 m-00001-of-00002", "m-00002-of-00002.gguf", "m-00001-of-00002 m-00002-of-00002"),
    ],
)
def test_the_file_that_a_tag_means(stems, tag, chosen):
    assert choose(stems, tag) == chosen.split()


@pytest.mark.parametrize(
    ("stems", "tag"),
    [("m-BF16", "F16"), ("m-Q4_K_M", "Q4_K"), (f"{SIDE_FILES} m-Q8_0", "Q4_K_M"), ("big-m", "m.gguf"), ("m-Q4", "Q.")],
)
def test_a_tag_that_no_model_has(stems, tag):
    with pytest.raises(NotFoundError, match=f"no file for the tag '{tag}'; it has '{stems.split()[-1]}.gguf'$"):
        choose(stems, tag)
