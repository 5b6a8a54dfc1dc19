"""The short causal convolution before a recurrence (ggml's ssm_conv). Its output is transposed to tokens-first."""

from ggjit import lang
from ggjit.kernels.core.grid import is_gpu, per_thread
from ggjit.kernels.core.lanes import folded
from ggjit.kernels.core.operands import Operand, View
from ggjit.kernels.core.sources import Source
from ggjit.lang import F32, Value

TILE = 64  # tokens and channels of a CPU's task: a cache line of each channel stays in L1 while its tokens are used
RUN = 4  # taps in one load


def convolve(output: Source, epilogue: Source, signal: Source, weights: Source, *, taps: int, by_taps: bool) -> None:
    """(B, D, T + taps - 1), (D, taps) -> (B, T, D). `by_taps` is for inputs whose last axes are contiguous."""
    target, after, x, w = View(output, writable=True), Operand(epilogue), Operand(signal), Operand(weights)
    sequences, tokens, channels = target.shape
    tall, wide = (4, 1) if is_gpu() else (TILE, TILE)
    with (
        per_thread((sequences, lang.ceil_div(tokens, tall), lang.ceil_div(channels, wide))) as (sequence, down, across),
        lang.loop(down * tall, lang.minimum(down * tall + tall, tokens)) as token,
    ):

        def across_channels(channel: Value) -> Value:
            total = lang.Var(lang.const(0, F32.vector(channel.lanes)))
            with lang.loop(taps) as tap:
                factors = x[sequence, channel, token + tap].cast(F32), w[channel, tap].cast(F32)
                total.value = lang.fma(*factors, total.value)
            return total.value

        def across_taps(channel: Value) -> Value:
            """Vector n holds the windows of channels n, n + RUN and so on, so that their sums come out in order."""
            if channel.spread is None:
                return across_channels(channel)
            first, lanes = channel.spread[0] + channel.spread[1][0], channel.lanes
            totals = [lang.Var(lang.const(0, F32.vector(lanes))) for _ in range(RUN)]
            with lang.loop(0, taps, RUN) as tap:
                for n, total in enumerate(totals):
                    own = [first + each for each in range(n, lanes, RUN)]
                    windows = _joined([x.row([sequence, each]).f32(lang.ramp(token + tap, RUN)) for each in own])
                    factors = _joined([w.row([each]).f32(lang.ramp(tap, RUN)) for each in own])
                    total.value = lang.fma(windows, factors, total.value)
            return folded([total.value for total in totals])

        result = after.carrying(across_taps if by_taps else across_channels).row((sequence, token))
        lang.strips(
            across * wide,
            lang.minimum(across * wide + wide, channels),
            lang.capabilities().lanes,
            result.bits,
            lambda channel, bits: target.store_bits((sequence, token, channel), bits),
        )


def _joined(runs: list[Value]) -> Value:
    return lang.pack([run[lane] for run in runs for lane in range(RUN)])
