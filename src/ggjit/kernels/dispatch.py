"""Picks, from a device's capabilities, the schedule for each kernel that has more than one."""

from ggjit import lang
from ggjit.dtypes import Interleaved
from ggjit.kernels.attention import flash_gpu, flash_tiles, flash_token, paged_cpu, paged_gpu
from ggjit.kernels.attention.flash import MANY, Flash, Settings, Team
from ggjit.kernels.attention.paged_cache import Attention, Heads
from ggjit.kernels.core.grid import alone, has_matrices, has_workgroups
from ggjit.kernels.core.sources import Source
from ggjit.kernels.matmul import activations, activations_gpu, matmul_cpu, matmul_gpu
from ggjit.kernels.matmul.activations import PackedProduct, Records
from ggjit.lang import Capabilities


def product_layout(caps: Capabilities, columns: int) -> Interleaved:
    """A CPU loads a word for each lane; each thread of a GPU loads 16 bytes."""
    return Interleaved(columns, caps.lanes, 4) if caps.lanes > 1 else Interleaved(columns, matmul_gpu.ROWS, 16)


def has_outer_product(caps: Capabilities) -> bool:
    """Whether weights that lie as (K, M) are multiplied as they are. On a GPU they are transposed first."""
    return caps.lanes > 1


def attention_heads(caps: Capabilities, size: int, per_key_head: int) -> Heads:
    splits = 4 if caps.lanes > 1 else 16 if has_matrices(caps) else 8  # for 8 key heads, about a large GPU's processors
    return Heads.of(size, per_key_head, splits, paged_gpu.most_heads(size, caps))


def quantize(*sources: Source, records: Records) -> None:
    (activations_gpu if activations_gpu.suits() else activations).quantize(*sources, records=records)


def packed_product(*sources: Source) -> None:
    gpu = matmul_gpu.packed if matmul_gpu.suits() else matmul_gpu.packed_portable
    (gpu if has_workgroups() else matmul_cpu.packed)(PackedProduct(*sources))


def dense_product(*sources: Source) -> None:
    gpu = matmul_gpu.dense if matmul_gpu.suits() else matmul_gpu.dense_portable
    (gpu if has_workgroups() else matmul_cpu.dense)(*sources)


def attend(*sources: Source, heads: Heads) -> None:
    problem = Attention(*sources, heads=heads)
    if paged_gpu.suits(heads):
        paged_gpu.attend(problem)
    else:
        with lang.without_cooperation():
            paged_cpu.attend(problem)


def flash_splits(caps: Capabilities) -> tuple[int, int]:
    """The most splits of a query's keys, and the number of partial results that keeps the device busy."""
    return (8, 2048) if caps.lanes > 1 else (32, 8192)


def flash(*sources: Source, settings: Settings) -> None:
    problem = Flash(*sources, settings=settings)
    if flash_gpu.suits(settings):
        flash_gpu.attend(problem)
        return
    queries, heads = problem.tokens * problem.group, 1 if has_workgroups() else settings.heads
    many = settings.many if flash_tiles.suits(settings) else False
    tiled = queries >= MANY if many is None else lang.const(many, lang.BOOL)
    taken = lang.select(tiled, problem.group, heads)
    parts = lang.select(tiled, lang.ceil_div(queries, flash_tiles.TILE), problem.tokens)
    # The queries come last, since neighbours then read the same keys.
    grid = (*problem.batch, problem.heads // taken, problem.splits, parts)
    with lang.without_cooperation(), alone(grid) as (*batch, number, split, part):
        team = Team(problem, batch, number * taken, split)
        if many is not False:
            with lang.when(tiled):
                flash_tiles.attend(team, part)
        if many is not True:
            with lang.when(~tiled):
                flash_token.attend(team, part, heads)
