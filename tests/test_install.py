import runpy
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(("machine", "newest"), [("x86_64", "0.45.1"), ("arm64", "0.50.0")])
def test_a_mac_gets_an_llvmlite_that_has_wheels_for_it(machine, newest):
    versions, mac = ["0.45.1", "0.46.0", "0.50.0"], {"sys_platform": "darwin", "platform_machine": machine}
    for each in map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]):
        if each.name == "llvmlite" and (each.marker is None or each.marker.evaluate(mac)):
            versions = list(each.specifier.filter(versions))
    assert versions[-1] == newest


@pytest.mark.parametrize(("machine", "minor", "refused"), [("x86_64", 13, 0), ("x86_64", 14, 1), ("arm64", 14, 0)])
def test_an_intel_mac_with_too_new_a_python_is_told_so(monkeypatch, machine, minor, refused):
    monkeypatch.setitem(
        sys.modules, "hatchling.builders.hooks.plugin.interface", SimpleNamespace(BuildHookInterface=object)
    )
    initialize, said = runpy.run_path(str(ROOT / "hatch_build.py"))["CheckPlatform"]().initialize, []
    initialize.__globals__["sys"] = SimpleNamespace(platform="darwin", version_info=(3, minor), exit=said.append)
    initialize.__globals__["platform"] = SimpleNamespace(machine=lambda: machine)
    initialize("standard", {})
    assert ["needs Python 3.11, 3.12 or 3.13" in each for each in said] == [True] * refused
