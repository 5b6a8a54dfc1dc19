"""The passes between building a kernel and rendering it: constant folding, dead-code removal, and verification."""

from ggjit.lang.fold import BINARY
from ggjit.lang.ir import BOOL, EFFECTS, INTRINSICS, Capabilities, Kernel, Node, Op, walk


def prune(body: list[Node]) -> list[Node]:
    """Folds variables that are never assigned and the branches on them, then drops what no store depends on."""
    size = -1
    while size != (size := sum(1 for _ in walk(body))):  # a dropped branch may have held a variable's only assignment
        body = _fold(body, {node.args[0] for node in walk(body) if node.op is Op.SET}, {})
    _merge_variables(body)
    dependencies: dict[Node, list[Node]] = {}
    for node in walk(body):
        for block in node.blocks:
            for inner in block:
                dependencies.setdefault(inner, []).append(node)
        if node.op is Op.SET:
            dependencies.setdefault(node.args[0], []).append(node)
    live, pending = set(), [node for node in walk(body) if node.op in EFFECTS]
    while pending:
        node = pending.pop()
        if node not in live:
            live.add(node)
            pending += (*node.args, *dependencies.get(node, ()))
    return _drop_dead(body, live)


def _fold(block: list[Node], assigned: set[Node], same: dict[Node, Node]) -> list[Node]:
    nodes = []
    for node in block:
        node.args = args = tuple(same.get(arg, arg) for arg in node.args)
        constants = [arg.attr[0] for arg in args if arg.op is Op.CONST and arg.type == BOOL]
        if node.op is Op.GET and args[0] not in assigned:
            same[node] = args[0].args[0]
        elif node.op in BINARY and len(constants) == 2:
            same[node] = Node(Op.CONST, BOOL, (), (BINARY[node.op](*constants),))
        elif node.op is Op.IF and constants:
            nodes += _fold((*node.blocks, [])[0 if constants[0] else 1], assigned, same)
        else:
            node.blocks = tuple(_fold(inner, assigned, same) for inner in node.blocks)
            nodes.append(node)
    return nodes


def _merge_variables(body: list[Node]) -> None:
    """Of variables that always get the same values together, reads only the first. Mesa gives each a register."""
    histories, first, stretch = dict[Node, list[object]](), dict[tuple[object, ...], Node](), 0
    ends = {block[-1] for node in walk(body) for block in node.blocks if block}
    for node in walk(body):
        if node.op in (Op.VAR, Op.SET):
            histories.setdefault(node if node.op is Op.VAR else node.args[0], []).append((stretch, node.args[-1]))
        stretch += node.op not in (Op.VAR, Op.SET) or node in ends
    for node in walk(body):
        if node.op is Op.GET:
            node.args = (first.setdefault(tuple(histories[node.args[0]]), node.args[0]),)


def _drop_dead(block: list[Node], live: set[Node]) -> list[Node]:
    nodes = [node for node in block if node in live]
    for node in nodes:
        node.blocks = tuple(_drop_dead(inner, live) for inner in node.blocks)
    return nodes


def verify(kernel: Kernel, caps: Capabilities) -> None:
    """Raises TypeError for IR that no backend could render. That is a fault in a kernel, never in a user's input."""

    def check(block: list[Node], outer: set[Node]) -> None:
        visible = set(outer)
        for node in block:
            if any(arg.op is not Op.CONST and arg not in visible for arg in node.args):
                raise TypeError(f"{kernel.name}: {node.op} uses a value outside the block that defines it")
            if not _well_typed(node, caps):
                raise TypeError(f"{kernel.name}: {node.op} cannot make {node.type} of {[a.type for a in node.args]}")
            for inner in node.blocks:
                check(inner, visible | {node})
            if not node.blocks:
                visible.add(node)

    check(kernel.body, set())
    shared = sum(memory.nbytes for memory in kernel.memories if memory.space == "shared")
    if kernel.workgroup > caps.workgroup or shared > caps.shared_bytes:
        raise TypeError(f"{kernel.name}: {kernel.workgroup} threads with {shared} shared bytes exceed the device")


def _well_typed(node: Node, caps: Capabilities) -> bool:
    types = [arg.type for arg in node.args]
    if node.op in INTRINSICS and node.op not in caps.features:
        return False
    match node.op:
        case Op.LT | Op.LE | Op.EQ | Op.SET:
            return types[0] == types[1]
        case Op.AND | Op.OR | Op.XOR | Op.SHL | Op.SHR | Op.MOD:
            return types == [node.type] * 2 and node.type is not None and node.type.kind != "float"
        case Op.ADD | Op.SUB | Op.MUL | Op.DIV:
            return types == [node.type] * 2 and node.type is not None and node.type.kind != "bool"
        case Op.FMA | Op.MATH:
            return set(types) == {node.type} and node.type is not None and node.type.kind == "float"
        case Op.SELECT:
            return node.type is not None and types == [BOOL.vector(node.type.lanes), node.type, node.type]
        case Op.BITCAST:
            return node.type is not None and types[0] is not None and types[0].bits == node.type.bits
        case Op.IF:
            return types == [BOOL]
        case Op.LOAD | Op.STORE:
            data = node.type or types[1]
            assert data is not None
            fits = 8 * node.attr.width == data.bits or (data.is_integer and 8 * node.attr.width < data.bits)
            # Where threads are the lanes, a kernel's own arrays are of words, so an offset must be known to start one.
            words = min(node.attr.width, node.attr.align) >= 4
            fits &= caps.lanes > 1 or words or node.attr.memory.space not in ("private", "shared")
            return fits and types[0] in (caps.index, caps.index.vector(data.lanes))
    return True
