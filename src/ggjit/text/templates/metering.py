"""Makes a compiled chat template charge its budget for what Jinja's sandbox does not see, such as loops."""

from collections.abc import Iterable
from typing import Any

from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.visitor import NodeTransformer

from ggjit.text.templates.budget import COMPARED, INTEGER_BITS, MAX_DEPTH, refuse

MAX_NAMES = 1_000
MAX_COPIED_NAMES = 1_000_000  # Jinja copies its table of them at each `if`
MAX_NESTED_NODES = 200_000  # Jinja goes through a node once more for each loop or macro around it

_SCOPES = (nodes.For, nodes.Macro, nodes.CallBlock, nodes.FilterBlock, nodes.AssignBlock, nodes.With, nodes.Scope)
_STATEMENTS = (*_SCOPES, nodes.Output, nodes.If, nodes.Assign, nodes.Break, nodes.Continue)
_STEPS = dict.fromkeys((nodes.Getattr, nodes.NSRef, nodes.Macro, nodes.CallBlock, nodes.For), 8)  # any other takes one


def check_tree(tree: nodes.Template) -> None:
    """Refuses what has no place in a chat template, or would take long to compile."""
    names, work, branches = set[str](), 0, 0
    pending: list[tuple[nodes.Node, int, int]] = [(tree, 0, 1)]
    while pending:
        node, depth, scopes = pending.pop()
        work, branches = work + scopes, branches + isinstance(node, nodes.If)
        if depth > MAX_DEPTH:
            refuse(f"nests more than {MAX_DEPTH} deep at line {node.lineno}")
        if isinstance(node, nodes.Stmt) and not isinstance(node, _STATEMENTS):
            refuse(f"uses include, import, extends, block or autoescape at line {node.lineno}, and none is allowed")
        if isinstance(node, nodes.Const) and isinstance(node.value, int) and node.value.bit_length() > INTEGER_BITS:
            refuse(f"has an integer of more than {INTEGER_BITS} bits at line {node.lineno}")
        if isinstance(node, nodes.Name | nodes.NSRef | nodes.Macro | nodes.Filter | nodes.Test):
            names.add(node.name)
        if len(names) > MAX_NAMES:
            refuse(f"has more than {MAX_NAMES:,} names")
        if work > MAX_NESTED_NODES or branches * len(names) > MAX_COPIED_NAMES:
            refuse("has too many branches, or too much inside nested loops and macros")
        pending += [(child, depth + 1, scopes + isinstance(node, _SCOPES)) for child in node.iter_child_nodes()]


def _steps(parts: Iterable[nodes.Node]) -> int:
    """The steps for running `parts` once. Nested bodies, calls and filters charge for themselves."""
    steps, pending = 1, list(parts)
    while pending:
        node = pending.pop()
        steps += _STEPS.get(type(node), 1)
        if isinstance(node, nodes.Const) and isinstance(node.value, str):
            steps += len(node.value) // COMPARED
        pending += node.iter_child_nodes(exclude=("body", "else_"))
    return steps


def _hook(name: str, argument: Any) -> nodes.Expr:
    """A call of a function in operations.py."""
    function = nodes.ImportedName(f"ggjit.text.templates.operations.{name}")
    return nodes.Call(function, [argument], [], None, None, lineno=argument.lineno)


def _charged(expression: Any, *others: nodes.Node) -> nodes.Expr:
    """An expression that charges for itself and `others`, for those that are evaluated outside any body."""
    return nodes.Or(_hook("spend", nodes.Const(_steps([expression, *others]))), expression, lineno=expression.lineno)


class AddHooks(NodeTransformer):
    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        self.generic_visit(node)
        match node:
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load") | nodes.Getitem(arg=nodes.Slice()):
                return _hook("track", node)
            case nodes.Concat():
                return _hook("concatenate", nodes.List(node.nodes, lineno=node.lineno))
            case nodes.Compare(ops=[nodes.Operand(op="eq" | "ne", expr=nodes.Const())]):
                pass  # the commonest comparison, whose time the constant bounds
            case nodes.Compare():
                node.expr = _hook("compared", node.expr)
                for operand in node.ops:
                    searches = operand is node.ops[-1] and operand.op in ("in", "notin")
                    operand.expr = _hook("searched" if searches else "compared", operand.expr)
            case nodes.Pair() if not isinstance(node.key, nodes.Const):
                node.key = _hook("compared", node.key)
            case nodes.Slice():  # from Python 3.12 on, a dict hashes it
                for field, bound in list(node.iter_fields()):
                    setattr(node, field, bound and _hook("compared", bound))
            case nodes.Call() | nodes.Filter() | nodes.Test():
                node.dyn_args = node.dyn_args and _hook("listed", node.dyn_args)
                node.dyn_kwargs = node.dyn_kwargs and _hook("listed", node.dyn_kwargs)
            case nodes.For() if node.test:
                node.test = _charged(node.test, node.target)
            case nodes.Macro() | nodes.CallBlock():
                node.defaults = list(map(_charged, node.defaults))
        return node


class MeteredGenerator(CodeGenerator):
    def visit_Template(self, node: nodes.Template, frame: Frame | None = None) -> None:
        super().visit_Template(node, frame)
        self.writeline("from ggjit.text.templates.operations import spend")
        # Templates written for llama.cpp set the keys of a dict as Jinja lets them set those of a namespace.
        self.writeline("Namespace = Namespace, dict")

    def blockvisit(self, body: Iterable[nodes.Node], frame: Frame) -> None:
        variables = 0 if frame.soft_frame else len(frame.symbols.loads)  # each is initialized on entry
        self.writeline(f"spend({_steps(body) + variables})")
        super().blockvisit(body, frame)

    def visit_Call(self, node: nodes.Call, frame: Frame, forward_caller: bool = False) -> None:
        if isinstance(node.node, nodes.ImportedName):  # a hook, which needs no sandbox
            self.write(f"{self.import_aliases[node.node.importname]}(")
            self.visit(node.args[0], frame)
            self.write(")")
        else:
            super().visit_Call(node, frame, forward_caller=forward_caller)
