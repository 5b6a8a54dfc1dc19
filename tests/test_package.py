import subprocess
import sys

import ggjit as gg
from ggjit import errors

SLOW_OR_OPTIONAL = {"cuda", "gguf", "huggingface_hub", "jinja2", "llvmlite", "pyopencl", "rich", "typer", "wgpu"}
SLOW_OR_OPTIONAL |= {"fastapi", "llguidance", "prometheus_client", "prompt_toolkit", "ray", "uvicorn"}


def test_every_public_name_exists():
    assert [name for name in gg.__all__ if not hasattr(gg, name)] == []


def test_every_error_is_public_and_also_a_built_in():
    for kind in vars(errors).values():
        if isinstance(kind, type) and kind is not gg.Error:
            assert kind.__name__ in gg.__all__
            assert issubclass(kind, gg.Error)
            assert any(base.__module__ == "builtins" and base not in gg.Error.__mro__ for base in kind.__mro__)


def test_importing_loads_nothing_slow_or_optional():
    code = "import sys, ggjit; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout.split()
    assert "numpy" in loaded
    assert not SLOW_OR_OPTIONAL.intersection(loaded)
    assert "ggjit.ops.lazy_ops" not in loaded


def test_names_that_are_imported_late_are_listed_at_once():
    code = "import ggjit; assert set(ggjit.__all__) <= set(dir(ggjit)); from ggjit import *; conv_2d, kernel.exp"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert not hasattr(gg, "conv_9d")
    assert not hasattr(gg.ops, "conv_9d")


def test_only_ops_and_the_documented_names_are_public():
    others = {name for name in gg.__all__ if not getattr(getattr(gg, name), "__module__", "").startswith("ggjit.ops.")}
    assert {name for name in others if not name.endswith("Error")} == {
        *("GGUF", "BatchWorker", "Completion", "Model", "Stream", "Tokenizer"),
        *("convert", "devices", "dim", "kernel", "load", "save_gguf", "serve_app"),
        *("finetune", "imatrix"),
        *("manual_seed", "rand", "randint", "randn"),
        *("can_cast", "finfo", "iinfo", "isdtype", "result_type", "e", "inf", "nan", "newaxis", "pi"),
        *("bfloat16", "float16", "float32", "float64", "int8", "int16", "int32", "int64"),
    }
    assert not any(hasattr(gg, name) for name in ("from_mapping", "copies", "lazy_ops", "apply", "a.b"))


def test_asking_for_a_common_op_or_a_submodule_imports_no_rare_op():
    code = "import sys; from ggjit import cli, silu; from ggjit.ops import padding; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout.split()
    assert "ggjit.ops.padding" in loaded
    assert "ggjit.ops.lazy_ops" not in loaded
