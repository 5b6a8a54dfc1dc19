import json

import pytest

import ggjit as gg


def test_penalties_and_biases_reach_the_model(ggjit, folder):
    flags = ["--repeat-penalty", 1.5, "--repeat-last-n", 3, "--presence-penalty", -2, "--frequency-penalty", 0.4]
    flags += ["-l", "70+2", "--logit-bias", "70+1.5", "-l", "2-inf"]
    result = ggjit("run", folder, "--raw", "-p", "Hello", "-n", 40, "-s", 1, "--json", *flags)
    options = {"repeat_penalty": 1.5, "repeat_last_n": 3, "presence_penalty": -2, "frequency_penalty": 0.4}
    with gg.load(folder, device="cpu") as model:
        expected = model.generate("Hello", 40, seed=1, logit_bias={70: 3.5, 2: -float("inf")}, **options)
    assert json.loads(result.out)["tokens"] == expected.tokens


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--mirostat 2 --mirostat-ent 3 --mirostat-lr 0.4", {"mirostat": 2, "mirostat_tau": 3, "mirostat_eta": 0.4}),
        (
            "--typical 0.5 --dry-multiplier 4 --dry-allowed-length 0 --dry-sequence-breaker none --samplers dry;typ_p",
            {"typical_p": 0.5, "dry_multiplier": 4, "dry_allowed_length": 0, "samplers": "dy"}
            | {"dry_sequence_breakers": []},
        ),
    ],
)
def test_llama_cpps_flags_for_samplers(ggjit, folder, flags, options):
    result = ggjit("run", folder, "--raw", "-p", "Hello", "-n", 40, "-s", 1, "--json", *flags.split())
    with gg.load(folder, device="cpu") as model:
        assert json.loads(result.out)["tokens"] == model.generate("Hello", 40, seed=1, **options).tokens


@pytest.mark.parametrize(
    ("flag", "text"),
    [
        ("-j", '{"const": "é"}'),
        ("--json-schema-file", '{"const": "é"}'),
        ("--grammar", r'root ::= "\"é\""'),
        ("--grammar-file", r'root ::= "\"é\""'),
        ("--regex", '"é"'),
    ],
)
def test_constraints_shape_the_answer(ggjit, folder, tmp_path, flag, text):
    (tmp_path / "given").write_text(text + "\r\n", "utf-8-sig")
    result = ggjit("run", folder, "-p", "Hello", flag, tmp_path / "given" if flag.endswith("file") else text)
    assert (result.code, result.out, result.err) == (0, '"é"\n', "")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-l", "5"], "15043+1"),
        (["-l", "5+inf"], "logit_bias[5]"),
        (["-j", "{"], "not valid JSON"),
        (["--grammar", "a", "--grammar-file", "b"], "not both"),
        (["--regex", "a", "-j", "{}"], "one constraint"),
        (["--grammar-file", "absent.gbnf"], "absent.gbnf"),
    ],
)
def test_bad_flags_are_refused_before_a_model_is_opened(ggjit, tmp_path, flags, message):
    result = ggjit("run", tmp_path / "absent.gguf", "-p", "Hello", *flags)
    assert result.code
    assert message in result.err
