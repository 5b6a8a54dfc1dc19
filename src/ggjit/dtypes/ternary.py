"""Q1_0, Q2_0, TQ1_0 and TQ2_0: at most two bits an element, for models that were trained with such weights."""

from ggjit import lang
from ggjit.dtypes.blocks import Block, BlockFormat, Field, bit_pairs, bits, flags, pack, write_half
from ggjit.dtypes.encoding import Run, lanes_for, rounded_codes
from ggjit.lang import F32, U32, Value


class Q1_0(BlockFormat):
    """A sign for each element."""

    fields = D, QS = Field(0, 2), Field(2, 16)
    lowest, highest, zero, levels = 0, 2, 1, (-1, 1)

    def codes(self, block: Block, quad: Value) -> Value:
        return flags(bits(block, self.QS, quad, 4)) << 1

    def encode(self, block: Block, x: Run, importance: Run | None) -> None:
        total = lang.Var(lang.const(0.0, F32))
        with lang.rolled(x.size) as at:  # in ggml's order, so that the sum is rounded as it is there
            total.value += abs(x[at])
        write_half(block, self.D, total.value / float(x.size))
        self.store_codes(block, x.codes(lambda each: lang.select(each >= 0.0, 1.0, 0.0)))

    def store_codes(self, block: Block, codes: Run) -> None:
        pack(block, self.QS, codes, 1)


class Q2_0(BlockFormat):
    """A byte holds four adjacent elements."""

    fields = D, QS = Field(0, 2), Field(2, 16)
    lowest, highest, zero = 0, 3, 1

    def codes(self, block: Block, quad: Value) -> Value:
        packed = bits(block, self.QS, quad, 8)
        packed |= packed << 12
        return (packed | packed << 6) & 0x03030303

    def encode(self, block: Block, x: Run, importance: Run | None) -> None:
        scale = x.magnitude()
        write_half(block, self.D, scale)
        self.store_codes(block, rounded_codes(x, scale, self.zero))

    def store_codes(self, block: Block, codes: Run) -> None:
        pack(block, self.QS, codes, 2)


class TQ1_0(BlockFormat):
    """A byte is a fraction of 256 with five digits in base 3. Runs of 32, 16 and 4 bytes give a digit each in turn."""

    fields = QS, D = Field(0, 52), Field(52, 2)
    lowest, highest, zero = 0, 2, 1

    def codes(self, block: Block, quad: Value) -> Value:
        def by_run(first: Value, second: Value, third: Value | int) -> Value:
            return lang.select(quad < 40, first, lang.select(quad < 60, second, third))

        word = block.read(self.QS, by_run(quad % 8, quad % 4 + 8, 12) * 4, 4)
        digit = by_run(quad // 8, quad // 4 - 10, quad % 4)
        power = lang.select(digit < 4, lang.const(0x1B090301, U32) >> digit % 4 * 8 & 0xFF, 81)  # 3 ** digit
        # Alternate bytes, so that each product has 16 bits to itself.
        if lang.has("halves") and word.lanes == lang.capabilities().lanes:
            low, high = lang.times_halves(word, power << 8), lang.times_halves(word & 0xFF00FF00, power)
            return lang.times_halves(low, 3, high=True) | lang.times_halves(high, 3, high=True) << 8
        even, odd = (((word >> shift & 0x00FF00FF) * power & 0x00FF00FF) * 3 & 0x03000300 for shift in (0, 8))
        return even >> 8 | odd

    def encode(self, block: Block, x: Run, importance: Run | None) -> None:
        scale = x.magnitude()
        write_half(block, self.D, scale)
        self.store_codes(block, rounded_codes(x, scale, self.zero))

    def store_codes(self, block: Block, codes: Run) -> None:
        for start, size, digits in ((0, 32, 5), (32, 16, 5), (48, 4, 4)):
            with lang.rolled(0, size, lanes_for(size)) as byte:
                at = lang.ramp(byte + 5 * start, lanes_for(size))
                terms = [codes[at + digit * size] * 3 ** (4 - digit) for digit in range(digits)]
                block.write(self.QS, byte + start, (sum(terms[1:], terms[0]) * 256 + 242) // 243, 1)


class TQ2_0(BlockFormat):
    fields = QS, D = Field(0, 64), Field(64, 2)
    lowest, highest, zero = 0, 3, 1
    levels = range(-1, 2)  # ggml never writes the fourth code

    def codes(self, block: Block, quad: Value) -> Value:
        return bit_pairs(block, self.QS, quad)

    def encode(self, block: Block, x: Run, importance: Run | None) -> None:
        scale = x.magnitude()
        write_half(block, self.D, scale)
        self.store_codes(block, rounded_codes(x, scale, self.zero))

    def store_codes(self, block: Block, codes: Run) -> None:
        pack(block, self.QS, codes, 2, apart=32)


TERNARY = (Q1_0(128), Q2_0(64), TQ1_0(256), TQ2_0(256))
