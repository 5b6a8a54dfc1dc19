"""Nodes, views, fusion, the memory plan and `Program`. Nothing here knows a particular op."""

from ggjit.graph.dims import Dim, Size, dim
from ggjit.graph.evaluate import placeholder, realize, realize_all, trace_program
from ggjit.graph.multi_device import MultiDeviceProgram, plan
from ggjit.graph.nodes import EMPTY, Node, Read, Ref, Schedule, Storage
from ggjit.graph.program import Program
from ggjit.graph.views import Shape, View

__all__ = [
    "EMPTY",
    "Dim",
    "MultiDeviceProgram",
    "Node",
    "Program",
    "Read",
    "Ref",
    "Schedule",
    "Shape",
    "Size",
    "Storage",
    "View",
    "dim",
    "placeholder",
    "plan",
    "realize",
    "realize_all",
    "trace_program",
]
