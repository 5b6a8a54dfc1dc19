import json
import subprocess
import sys

import pytest
import typer
from support import tiny

from ggjit.cli import app, plain

REPORT = """
import atexit, json, sys
from ggjit import lang
from ggjit.cli import main
from ggjit.graph import Program

def counted(function, calls):
    return lambda *arguments, **options: calls.append(1) or function(*arguments, **options)

traced, planned = [], []
lang.build, Program.__init__ = counted(lang.build, traced), counted(Program.__init__, planned)
atexit.register(lambda: print(json.dumps([len(traced), len(planned), list(sys.modules)]), file=sys.stderr))
main()
"""
SLOW = {"gguf", "huggingface_hub", "ml_dtypes", "pydantic", "rich", "llguidance", "fastapi", "ggjit.conformance"}
SLOW |= {"asyncio", "ggjit.ops.lazy_ops"}


def test_a_warm_run_traces_nothing_plans_no_layer_twice_and_imports_nothing_slow(tmp_path):
    def run(layers):
        folder = tiny.build(tmp_path / str(layers), "bf16", layers=layers)
        options = ["-p", "Héllo", "-n", "2", "--temp", "0", "--stop", "x", "--quant", "q8_0", "--device", "cpu"]
        done = subprocess.run([sys.executable, "-c", REPORT, "run", folder, *options], capture_output=True, check=True)
        return json.loads(done.stderr)

    (_, few, _), (traced, many, modules) = run(3), run(9)
    assert traced == 0
    assert many == few
    assert not SLOW.intersection(modules)


@pytest.mark.parametrize("name", app.COMMANDS)
def test_a_plain_value_is_what_typer_would_make_of_it(name):
    def outcome(process, value):
        try:
            result = process(context, value)
        except typer.BadParameter as error:
            return str(error)
        return repr(list(result or ()) if parameter.multiple or parameter.nargs == -1 else result)

    command = typer.main.get_command(app._app([name])).commands[name]
    assert isinstance(command, plain.PlainCommand)
    context = typer.Context(command)
    texts = [
        "",
        "0",
        "-0",
        "1",
        "007",
        "-1",
        "-3",
        "0.5",
        "1.0",
        "1.5",
        "1e3",
        " 1",
        "1\n",
        "٣",
        "nan",
        "9" * 30,
        "é\udcff",
    ]
    for parameter in command.params:
        if "process_value" in vars(parameter):
            values = [[text, "x"] for text in texts] if parameter.multiple or parameter.nargs == -1 else texts
            for value in (parameter.default, *values):
                careful = type(parameter).process_value.__get__(parameter)
                assert outcome(parameter.process_value, value) == outcome(careful, value), (parameter.name, value)
