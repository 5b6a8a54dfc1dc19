"""Compiling a chat template to Python that pays for its work as it goes. Nothing is evaluated while compiling."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame

from ggjit.text.templates.budget import DEEPEST, INTEGER_BITS, SCANNED, refuse

MOST_NAMES = 1_000
MOST_COPIED_NAMES = 1_000_000  # Jinja copies its table of them at each `if`
MOST_NESTED_NODES = 200_000  # Jinja goes through a node once more for each loop or macro around it

_SCOPES = (nodes.For, nodes.Macro, nodes.CallBlock, nodes.FilterBlock, nodes.AssignBlock, nodes.With, nodes.Scope)
_STATEMENTS = (*_SCOPES, nodes.Output, nodes.If, nodes.Assign, nodes.Break, nodes.Continue)
_BODIES = ("body", "else_")
_STEPS = dict.fromkeys((nodes.Getattr, nodes.NSRef, nodes.Macro, nodes.CallBlock, nodes.For), 8)  # any other takes one


def check_tree(tree: nodes.Template) -> None:
    """Refuses what has no place in a chat template, or would take long to compile."""
    names, work, branches = set[str](), 0, 0
    pending: list[tuple[nodes.Node, int, int]] = [(tree, 0, 1)]
    while pending:
        node, depth, scopes = pending.pop()
        work, branches = work + scopes, branches + isinstance(node, nodes.If)
        if depth > DEEPEST:
            refuse(f"nests more than {DEEPEST} deep at line {node.lineno}")
        if isinstance(node, nodes.Stmt) and not isinstance(node, _STATEMENTS):
            refuse(f"uses include, import, extends, block or autoescape at line {node.lineno}, and none is allowed")
        if isinstance(node, nodes.Const) and isinstance(node.value, int) and node.value.bit_length() > INTEGER_BITS:
            refuse(f"has an integer of more than {INTEGER_BITS} bits at line {node.lineno}")
        if isinstance(node, nodes.Name | nodes.NSRef | nodes.Macro | nodes.Filter | nodes.Test):
            names.add(node.name)
        if len(names) > MOST_NAMES:
            refuse(f"has more than {MOST_NAMES:,} names")
        if work > MOST_NESTED_NODES or branches * len(names) > MOST_COPIED_NAMES:
            refuse("has too many branches, or too much inside nested loops and macros")
        pending += [(child, depth + 1, scopes + isinstance(node, _SCOPES)) for child in node.iter_child_nodes()]


def _steps(parts: Iterable[nodes.Node]) -> int:
    """What running `parts` once takes, apart from the bodies within them and what charges for itself."""
    steps, pending = 1, list(parts)
    while pending:
        node = pending.pop()
        steps += _STEPS.get(type(node), 1)
        if isinstance(node, nodes.Const) and isinstance(node.value, str):
            steps += len(node.value) // (8 * SCANNED)
        pending += node.iter_child_nodes(exclude=_BODIES)
    return steps


def _through(name: str, *arguments: nodes.Expr) -> nodes.Expr:
    """A direct call of one of the environment's methods."""
    return nodes.Call(nodes.EnvironmentAttribute(name), list(arguments), [], None, None, lineno=arguments[-1].lineno)


class MeteredGenerator(CodeGenerator):
    """Jinja's sandbox sees calls, attributes and arithmetic. This routes the rest through the environment too."""

    def visit_Template(self, node: nodes.Template, frame: Frame | None = None) -> None:
        super().visit_Template(node, frame)
        # Templates written for llama.cpp set the keys of a dict as Jinja lets them set those of a namespace.
        self.writeline("Namespace = Namespace, dict")

    def blockvisit(self, body: Iterable[nodes.Node], frame: Frame) -> None:
        entered = 0 if frame.soft_frame else len(frame.symbols.loads)
        self.writeline(f"environment.spend({_steps(body) + entered})")
        super().blockvisit(body, frame)

    def macro_body(self, node: nodes.Macro | nodes.CallBlock, frame: Frame) -> Any:
        node.defaults = [_paid(default) for default in node.defaults]
        return super().macro_body(node, frame)

    def signature(self, node: nodes.Call | nodes.Filter | nodes.Test, frame: Frame, extra_kwargs: Any = None) -> None:
        node.dyn_args = node.dyn_args and _through("listed", node.dyn_args)
        node.dyn_kwargs = node.dyn_kwargs and _through("listed", node.dyn_kwargs)
        super().signature(node, frame, extra_kwargs)

    def visit_For(self, node: nodes.For, frame: Frame) -> None:
        if node.test:
            node.test = _paid(node.test, _steps([node.target]))
        super().visit_For(node, frame)

    def visit_Call(self, node: nodes.Call, frame: Frame, forward_caller: bool = False) -> None:
        if not isinstance(node.node, nodes.EnvironmentAttribute):
            super().visit_Call(node, frame, forward_caller=forward_caller)
            return
        self.write(f"environment.{node.node.name}(")
        for argument in node.args:
            self.visit(argument, frame)
            self.write(", ")
        self.write(")")

    def visit_Concat(self, node: nodes.Concat, frame: Frame) -> None:
        self.visit(_through("joined", *node.nodes), frame)

    def visit_Compare(self, node: nodes.Compare, frame: Frame) -> None:
        operands = [node.expr, *(operand.expr for operand in node.ops)]
        if len(operands) > 2:
            node.expr, *others = (_through("weighed", operand) for operand in operands)
            node.ops = [nodes.Operand(old.op, new) for old, new in zip(node.ops, others, strict=True)]
        elif node.ops[0].op in ("in", "notin") or not any(isinstance(it, nodes.Const) for it in operands):
            self.visit(_through("compare", nodes.Const(node.ops[0].op), *operands), frame)
            return
        super().visit_Compare(node, frame)

    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        with self._inside("sliced" if isinstance(node.arg, nodes.Slice) else ""):
            super().visit_Getitem(node, frame)

    def visit_List(self, node: nodes.List, frame: Frame) -> None:
        with self._inside("keep"):
            super().visit_List(node, frame)

    def visit_Tuple(self, node: nodes.Tuple, frame: Frame) -> None:
        with self._inside("keep" if node.ctx == "load" else ""):
            super().visit_Tuple(node, frame)

    def visit_Dict(self, node: nodes.Dict, frame: Frame) -> None:
        for pair in node.items:
            pair.key = pair.key if isinstance(pair.key, nodes.Const) else _through("weighed", pair.key)
        with self._inside("keep"):
            super().visit_Dict(node, frame)

    @contextmanager
    def _inside(self, name: str) -> Iterator[None]:
        self.write(f"environment.{name}(" if name else "")
        yield
        self.write(")" if name else "")


def _paid(expression: Any, more: int = 0) -> nodes.Expr:
    """For an expression that is evaluated outside any body."""
    return nodes.Or(_through("spend", nodes.Const(_steps([expression]) + more)), expression, lineno=expression.lineno)
