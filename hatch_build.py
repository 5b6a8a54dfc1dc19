"""Stops an installation that could only end in a failed build of LLVM's bindings."""

import platform
import sys

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CheckPlatform(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, object]) -> None:
        if (sys.platform, platform.machine()) == ("darwin", "x86_64") and sys.version_info >= (3, 14):
            sys.exit(
                "On an Intel Mac, ggjit needs Python 3.11, 3.12 or 3.13: llvmlite has no wheel for a later one. "
                "On Apple silicon, use a Python that was built for arm64."
            )
