"""Nodes, views, fusion, the memory plan and `Program`. Nothing here knows a particular op."""

# ruff: noqa: F401
# mypy: implicit-reexport
from ggjit.graph.dims import Dim, Size, dim
from ggjit.graph.evaluate import placeholder, realize, trace_program
from ggjit.graph.multi_device import MultiDeviceProgram, plan
from ggjit.graph.nodes import EMPTY, Node, Read, Ref, Schedule, Storage
from ggjit.graph.program import Executable, Program
from ggjit.graph.views import Shape, View
