import pytest


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--size", "80MB"], "needs --calibrate"),
        (["--size", "large", "--calibrate", "-"], "such as 80MB"),
        (["--size", "10 kB", "--calibrate", "-", "-t", "1"], "does not fit in 10,000 bytes: the least is"),
    ],
)
def test_a_size_that_cannot_be_met_writes_nothing(ggjit, folder, tmp_path, options, message):
    result = ggjit("convert", folder, "-o", tmp_path / "a.gguf", *options, stdin=b"Hello world")
    assert (result.code, message in result.err, list(tmp_path.iterdir())) == (1, True, [])
