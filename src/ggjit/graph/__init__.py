"""Nodes, views, fusion, the memory plan and `Program`. Nothing here knows a particular op."""

from ggjit.graph.dims import Dim as Dim
from ggjit.graph.dims import Size as Size
from ggjit.graph.dims import dim as dim
from ggjit.graph.evaluate import placeholder as placeholder
from ggjit.graph.evaluate import realize as realize
from ggjit.graph.evaluate import trace_program as trace_program
from ggjit.graph.multi_device import MultiDeviceProgram as MultiDeviceProgram
from ggjit.graph.multi_device import plan as plan
from ggjit.graph.nodes import EMPTY as EMPTY
from ggjit.graph.nodes import Node as Node
from ggjit.graph.nodes import Read as Read
from ggjit.graph.nodes import Ref as Ref
from ggjit.graph.nodes import Schedule as Schedule
from ggjit.graph.nodes import Storage as Storage
from ggjit.graph.program import Executable as Executable
from ggjit.graph.program import Program as Program
from ggjit.graph.views import Shape as Shape
from ggjit.graph.views import View as View
