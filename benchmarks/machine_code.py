"""Runs a kernel's sm_90 machine code on the CPU, and counts the instructions that its warps issue.

All threads of some blocks run side by side, as NumPy arrays. Where a branch parts them, those at
the lowest address go first, and they meet again where the code says so. An instruction counts once
for each warp that has a thread at it, whatever its predicate. It knows the instructions that nvcc
makes of our kernels, and raises an error at any other.
"""

import operator
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

WARP = 32
ARGUMENTS_AT = 0x210  # In the bank of constants.
SHARED_AT = 0x400
REGION_BITS = 40  # An address's upper bits number its tensor.
WORD = 0xFFFFFFFF

Words = NDArray[np.int64]  # A 32-bit word for each thread, without a sign.
Mask = NDArray[np.bool_]
Halves = NDArray[np.uint16]

COMPARISONS = {
    "EQ": operator.eq,
    "NE": operator.ne,
    "LT": operator.lt,
    "LE": operator.le,
    "GT": operator.gt,
    "GE": operator.ge,
    "NEU": operator.ne,
    "GEU": lambda a, b: ~(a < b),
    "NAN": lambda a, b: np.isnan(a) | np.isnan(b),
}
LOGIC = {"AND": operator.and_, "OR": operator.or_, "XOR": operator.xor}
# Without tensors, their results are all 0.
ARITHMETIC = {"FFMA", "FADD", "HADD2", "F2FP", "HMMA"}


@dataclass
class Instruction:
    guard: str
    name: str
    flags: list[str]
    operands: list[str]


def parse(listing: str) -> list[Instruction]:
    """From cuobjdump's listing of one function. Each instruction takes 16 bytes."""
    code = []
    for guard, opcode, rest in re.findall(
        r"/\*\w{4,}\*/\s+(?:@(\S+) )?([\w.]+) ?(.*?) ?;", listing
    ):
        name, *flags = opcode.split(".")
        operands = [text.strip() for text in rest.replace(".reuse", "").split(",")]
        code.append(Instruction(guard, name, flags, operands))
    return code


def signed(words: Words) -> Words:
    return (words ^ 1 << 31) - (1 << 31)


def as_floats(words: Words) -> NDArray[np.float32]:
    return words.astype(np.uint32).view(np.float32)


def as_words(values: NDArray[np.floating]) -> Words:
    return values.astype(np.float32).view(np.uint32).astype(np.int64)


def widen(bits: Words, brain: bool) -> NDArray[np.float32]:
    if brain:
        return as_floats(bits << 16)
    return bits.astype(np.uint16).view(np.float16).astype(np.float32)


def narrow(words: Words, brain: bool) -> Words:
    if brain:
        return (words + 0x7FFF + (words >> 16 & 1)) >> 16
    return as_floats(words).astype(np.float16).view(np.uint16).astype(np.int64)


def look_up(table: int, a: NDArray, b: NDArray, c: NDArray) -> NDArray:
    """The function of three bits that has this truth table."""
    result = a ^ a
    for row in range(8):
        if table >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


@dataclass
class Machine:
    """Without `regions`, global memory reads as zeros, and arithmetic on floats is left out."""

    arguments: bytes
    blocks: Sequence[int]
    threads: int
    shared_bytes: int
    regions: dict[int, Halves] | None
    issued: int = 0
    products: int = 0  # The MMAs among them.
    registers: dict[str, NDArray] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.size = len(self.blocks) * self.threads
        self.zeros = np.zeros(self.size, np.int64)
        self.active = np.ones(self.size, bool)
        self.constants = np.frombuffer(bytes(ARGUMENTS_AT) + self.arguments, np.uint8)
        self.shared = np.full(len(self.blocks) * self.shared_bytes // 2, 0xFFFF, np.uint16)
        self.shared_start = np.arange(self.size) // self.threads * self.shared_bytes

    def run(self, code: list[Instruction]) -> None:
        ready = {0: np.ones(self.size, bool)}
        at_join: dict[int, Mask] = {}
        at_barrier: dict[int, Mask] = {}

        def park(place: dict[int, Mask], address: int, threads: Mask) -> None:
            if threads.any():
                place[address] = place[address] | threads if address in place else threads

        while waiting := ready or at_join or at_barrier:
            address = min(waiting)
            threads = waiting.pop(address)
            warps = int(threads.reshape(-1, WARP).any(axis=1).sum())
            while True:
                step = code[address]
                address += 1
                self.issued += warps
                self.products += warps * (step.name == "HMMA")
                self.active = threads & self.truth(step.guard) if step.guard else threads
                if step.name == "BRA":
                    *conditions, target = step.operands
                    taken = self.active & self.truth(conditions[0] if conditions else "PT")
                    park(ready, int(target, 16) // 16, taken)
                    park(ready, address, threads & ~taken)
                elif step.name == "EXIT":
                    leaving = self.active & self.truth(step.operands[0] or "PT")
                    park(ready, address, threads & ~leaving)
                elif step.name in ("BSYNC", "WARPSYNC", "BAR"):
                    park(at_barrier if step.name == "BAR" else at_join, address, threads)
                else:
                    self.execute(step)
                    if address not in ready:
                        continue
                    park(ready, address, threads)
                break

    def execute(self, step: Instruction) -> None:
        name = step.name.removeprefix("U")  # A warp's uniform registers are kept for each thread.
        if name in ("NOP", "BSSY", "BREAK", "DEPBAR", "LDGDEPBAR") or step.guard == "!PT":
            return
        if self.regions is None and name in ARITHMETIC:
            self.write(step.operands[0], self.zeros)
            return
        action: Callable[..., None] | None = getattr(self, f"do_{name.lower()}", None)
        if action is None:
            raise NotImplementedError(f"the interpreter doesn't know {step}")
        action(step.flags, *step.operands)

    # Operands.

    @staticmethod
    def later(register: str, count: int) -> str:
        bank = register.rstrip("0123456789")
        return register if bank == register else f"{bank}{int(register[len(bank) :]) + count}"

    def read(self, text: str) -> Words:
        """A negated register is its complement plus 1, which may carry."""
        if text in self.registers:
            return self.registers[text]
        if "0x" in text:
            return self.zeros + (int(text, 16) & WORD)
        if text[0] in "-~":
            return (self.read(text[1:]) ^ WORD) + (text[0] == "-")
        if re.fullmatch(r"U?R(Z|\d+)", text):
            return self.zeros
        raise NotImplementedError(f"the interpreter doesn't know the operand {text}")

    def read_pair(self, text: str) -> Words:
        return self.read(text) | self.read(self.later(text, 1)) << 32

    def read_float(self, text: str) -> NDArray[np.float64]:
        if "R" not in text:
            return self.zeros + float(text.replace("QNAN", "NAN"))
        values = as_floats(self.read(text.strip("-|"))).astype(np.float64)
        values = abs(values) if "|" in text else values
        return -values if text[0] == "-" else values

    def truth(self, text: str) -> Mask:
        name = text.lstrip("!")
        value = self.registers.get(name)
        if value is None:
            value = np.full(self.size, name.endswith("T"))
        return ~value if text[0] == "!" else value

    def write(self, register: str, words: Words, count: int = 1) -> None:
        for index in range(0 if register.endswith("Z") else count):
            name = self.later(register, index) if index else register
            word = (words >> 32 if index else words) & WORD
            self.registers[name] = np.where(self.active, word, self.registers.get(name, 0))

    def write_truth(self, predicate: str, value: Mask) -> None:
        if not predicate.endswith("T"):
            self.registers[predicate] = np.where(self.active, value, self.truth(predicate))

    def split(self, operands: Sequence[str]) -> tuple[list[str], list[str], Words]:
        """The predicates that take carries, the numbers, and the sum of the carries that enter."""
        outs, numbers, carry = [], [], self.zeros
        for text in operands:
            if "P" not in text:
                numbers.append(text)
            elif numbers:
                carry = carry + self.truth(text)
            else:
                outs.append(text)
        return outs, numbers, carry

    def write_sum(self, target: str, outs: list[str], total: Words) -> None:
        self.write(target, total)
        for index, predicate in enumerate(outs):
            self.write_truth(predicate, total >> 32 > index)

    # Integers.

    def do_mov(self, flags: list[str], target: str, source: str) -> None:
        self.write(target, self.read(source))

    do_r2ur = do_mov

    def do_cs2r(self, flags: list[str], target: str, source: str) -> None:
        self.write(target, {"SRZ": self.zeros}[source], 2)

    def do_s2r(self, flags: list[str], target: str, source: str) -> None:
        special = {
            "SR_TID.X": np.arange(self.size) % self.threads,
            "SR_CTAID.X": np.repeat(self.blocks, self.threads),
            "SR_CgaCtaId": self.zeros,
        }
        self.write(target, special[source])

    do_s2ur = do_s2r

    def do_iadd3(self, flags: list[str], target: str, *operands: str) -> None:
        outs, numbers, carry = self.split(operands)
        self.write_sum(target, outs, sum(map(self.read, numbers), carry))

    do_viadd = do_iadd3

    def do_imad(self, flags: list[str], target: str, *operands: str) -> None:
        outs, (a, b, c), carry = self.split(operands)
        factors = [self.read(text) & WORD for text in (a, b)]
        product = operator.mul(*(factors if "U32" in flags else map(signed, factors)))
        if "WIDE" not in flags and "HI" not in flags:
            self.write(target, product + self.read(c) + carry)
            return
        total = product + self.read_pair(c) + carry
        if "HI" in flags:
            self.write(target, total >> 32)
        else:
            self.write(target, total, 2)
        for predicate in outs:
            self.write_truth(predicate, total.view(np.uint64) < product.view(np.uint64))

    def do_lea(self, flags: list[str], target: str, *operands: str) -> None:
        outs, (low, addend, *high, shift), carry = self.split(operands)
        wide = self.read(low) | self.read(high[0]) << 32 if high else signed(self.read(low))
        shifted = wide << int(shift, 16) >> (32 if "HI" in flags else 0)
        self.write_sum(target, outs, (shifted & WORD) + self.read(addend) + carry)

    def do_shf(self, flags: list[str], target: str, low: str, shift: str, high: str) -> None:
        wide = self.read(low) | self.read(high) << 32
        count = np.minimum(self.read(shift), 63 if flags[1].endswith("64") else 32)
        if flags[0] == "L":
            wide = wide << count
        elif flags[1][0] == "S":
            wide = wide >> count
        else:
            wide = (wide.view(np.uint64) >> count.view(np.uint64)).view(np.int64)
        self.write(target, wide >> 32 if "HI" in flags else wide)

    def do_lop3(self, flags: list[str], *operands: str) -> None:
        *predicates, target, a, b, c, table, also = operands
        result = look_up(int(table, 16), *map(self.read, (a, b, c))) & WORD
        self.write(target, result)
        for predicate in predicates:
            self.write_truth(predicate, (result != 0) | self.truth(also))

    def do_prmt(self, flags: list[str], target: str, low: str, choice: str, high: str) -> None:
        wide = self.read(low) | self.read(high) << 32
        result = self.zeros
        for index in range(4):
            digit = int(choice, 16) >> 4 * index
            byte = wide >> 8 * (digit & 7) & 0xFF
            result = result | ((byte >> 7) * 0xFF if digit & 8 else byte) << 8 * index
        self.write(target, result)

    def do_sel(self, flags: list[str], target: str, a: str, b: str, first: str) -> None:
        self.write(target, np.where(self.truth(first), self.read(a), self.read(b)))

    def do_viaddmnmx(
        self, flags: list[str], target: str, a: str, b: str, c: str, least: str
    ) -> None:
        pair = [(self.read(a) + self.read(b)) & WORD, self.read(c) & WORD]
        pair = pair if "U32" in flags else list(map(signed, pair))
        result = np.where(self.truth(least), np.minimum(*pair), np.maximum(*pair))
        self.write(target, np.maximum(result, 0) if "RELU" in flags else result)

    def do_vimnmx(self, flags: list[str], target: str, a: str, b: str, least: str) -> None:
        self.do_viaddmnmx(flags, target, a, "RZ", b, least)

    # Predicates.

    def set_predicates(
        self, flags: list[str], targets: Sequence[str], holds: Mask, other: str
    ) -> None:
        combine = next(LOGIC[flag] for flag in flags if flag in LOGIC)
        values = [combine(value, self.truth(other)) for value in (holds, ~holds)]
        for target, value in zip(targets, values, strict=True):
            self.write_truth(target, value)

    def do_isetp(self, flags: list[str], *operands: str) -> None:
        pair = [self.read(text) & WORD for text in operands[2:4]]
        a, b = pair if "U32" in flags else map(signed, pair)
        holds = COMPARISONS[flags[0]](a, b)
        if "EX" in flags:  # The lower words have been compared.
            holds = np.where(a == b, self.truth(operands[5]), holds)
        self.set_predicates(flags, operands[:2], holds, operands[4])

    def do_fsetp(self, flags: list[str], *operands: str) -> None:
        holds = COMPARISONS[flags[0]](*map(self.read_float, operands[2:4]))
        self.set_predicates(flags, operands[:2], holds, operands[4])

    def do_plop3(self, flags: list[str], *operands: str) -> None:
        inputs = [self.truth(text) for text in operands[2:5]]
        for target, table in zip(operands[:2], operands[5:], strict=True):
            self.write_truth(target, look_up(int(table, 16), *inputs))

    def do_p2r(self, flags: list[str], target: str, _: str, rest: str, chosen: str) -> None:
        bits = sum((self.truth(f"P{index}") << index for index in range(7)), self.zeros)
        self.write(target, bits & int(chosen, 16) | self.read(rest) & ~int(chosen, 16))

    def do_r2p(self, flags: list[str], _: str, source: str, chosen: str) -> None:
        for index in range(7):
            if int(chosen, 16) >> index & 1:
                self.write_truth(f"P{index}", self.read(source) >> index & 1 == 1)

    # Floats.

    def do_ffma(self, flags: list[str], target: str, a: str, b: str, c: str) -> None:
        self.write(target, as_words(self.read_float(a) * self.read_float(b) + self.read_float(c)))

    def do_fadd(self, flags: list[str], target: str, a: str, b: str) -> None:
        self.do_ffma(flags, target, a, "1", b)

    def do_fsel(self, flags: list[str], target: str, a: str, b: str, first: str) -> None:
        chosen = np.where(self.truth(first), self.read_float(a), self.read_float(b))
        self.write(target, as_words(chosen))

    def do_hadd2(self, flags: list[str], target: str, zero: str, source: str) -> None:
        register, half = source.split(".")
        bits = self.read(register) >> {("-RZ", "H0_H0"): 0, ("-RZ", "H1_H1"): 16}[zero, half]
        self.write(target, as_words(widen(bits & 0xFFFF, brain=False)))

    def do_hfma2(self, flags: list[str], target: str, *operands: str) -> None:
        """nvcc uses it only to load a constant."""
        high, low = np.array(list(map(float, operands[2:])), np.float16).view(np.uint16)
        self.write(target, self.read(operands[1]) + (int(high) << 16 | int(low)))

    def do_f2fp(self, flags: list[str], target: str, high: str, low: str) -> None:
        halves = [narrow(self.read(text), "BF16" in flags) for text in (high, low)]
        self.write(target, halves[0] << 16 | halves[1])

    def do_hmma(self, flags: list[str], target: str, a: str, b: str, c: str) -> None:
        """The layout is that of multiply_matrices in csrc/cuda/device.h."""
        if flags[0] != "16816":
            raise NotImplementedError("the interpreter multiplies only matrices of halves")

        def matrix(first: str, index: int) -> NDArray[np.float32]:
            words = self.read(self.later(first, index))
            pairs = np.stack([words & 0xFFFF, words >> 16], axis=1)
            return widen(pairs, "BF16" in flags).reshape(-1, 8, 8)

        results = []
        for half in range(2):
            product = sum(matrix(a, half + 2 * k) @ matrix(b, k).swapaxes(1, 2) for k in range(2))
            for column, sums in enumerate(product.reshape(-1, 2).T):
                results.append(sums + self.read_float(self.later(c, 2 * half + column)))
        for index, sums in enumerate(results):
            self.write(self.later(target, index), as_words(sums))

    # Memory.

    def address(self, text: str) -> Words:
        total = self.zeros
        for part in text[text.rindex("[") + 1 : -1].split("+"):
            if part.endswith(".64"):
                total = total + self.read_pair(part[:-3])
            else:
                total = total + signed(self.read(part))
        return total

    def locate(self, text: str, size: int, lanes: Mask) -> Iterator[tuple[Halves, Mask, Words]]:
        """Each memory that an access touches, with its lanes and the places of their halves."""
        is_global = ".64" in text
        if is_global and self.regions is None:
            return
        address = self.address(text)
        for region in np.unique(address[lanes] >> REGION_BITS):
            some = lanes & (address >> REGION_BITS == region)
            if is_global:
                memory, offset = self.regions[region], address[some] - (region << REGION_BITS)
                limit, start = memory.nbytes, 0
            else:
                memory, offset = self.shared, address[some] - SHARED_AT
                limit, start = self.shared_bytes, self.shared_start[some]
            if (offset % size).any():
                raise RuntimeError(f"a misaligned access at {text}")
            if ((offset < 0) | (offset + size > limit)).any():
                raise RuntimeError(f"an access out of bounds at {text}")
            yield memory, some, (start + offset)[:, None] // 2 + np.arange(size // 2)

    def load(self, text: str, size: int, lanes: Mask) -> Halves:
        halves = np.zeros((self.size, max(size, 4) // 2), np.uint16)
        for memory, some, places in self.locate(text, size, lanes):
            halves[some, : size // 2] = memory[places]
        return halves

    def store(self, text: str, size: int, halves: Halves) -> None:
        for memory, some, places in self.locate(text, size, self.active):
            memory[places] = halves[some, : size // 2]

    @staticmethod
    def size_of(flags: list[str]) -> int:
        sizes = {"U8": 1, "U16": 2, "64": 8, "128": 16}
        return next((sizes[flag] for flag in flags if flag in sizes), 4)

    def write_all(self, first: str, words: NDArray[np.uint32]) -> None:
        for index, column in enumerate(words.T):
            self.write(self.later(first, index), column.astype(np.int64))

    def do_lds(self, flags: list[str], target: str, source: str) -> None:
        self.write_all(target, self.load(source, self.size_of(flags), self.active).view(np.uint32))

    def do_sts(self, flags: list[str], target: str, source: str) -> None:
        size = self.size_of(flags)
        words = [self.read(self.later(source, index)) for index in range(max(size // 4, 1))]
        self.store(target, size, np.stack(words, axis=1).astype(np.uint32).view(np.uint16))

    do_ldg, do_ld, do_stg, do_st = do_lds, do_lds, do_sts, do_sts

    def do_ldgsts(self, flags: list[str], target: str, source: str, valid: str = "PT") -> None:
        size = self.size_of(flags)
        self.store(target, size, self.load(source, size, self.active & self.truth(valid)))

    def do_ldsm(self, flags: list[str], target: str, source: str) -> None:
        matrices = self.load(source, 16, self.active).reshape(-1, 4, 8, 8)
        if "MT88" in flags:
            matrices = matrices.swapaxes(2, 3)
        words = np.ascontiguousarray(matrices).view(np.uint32).reshape(-1, 4, WARP)
        self.write_all(target, words.swapaxes(1, 2).reshape(-1, 4))

    def do_ldc(self, flags: list[str], target: str, source: str) -> None:
        size = self.size_of(flags)
        address = np.where(self.active, self.address(source), 0)
        value = self.constants[: len(self.constants) // size * size].view(f"<u{size}")
        self.write(target, value[address // size].astype(np.int64), 2 if size == 8 else 1)
