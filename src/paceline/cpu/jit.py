"""Kernels written in Python, which LLVM compiles for this processor and torch's own threads run.

A kernel's body runs once, on symbols, and what it does to them becomes machine code. That takes milliseconds,
so nothing is cached on disk, and it needs no C compiler. Python's own loops and conditions unroll; those of
`Code` happen when the kernel runs.
"""

import contextlib
import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from llvmlite import ir

from paceline.cpu.machine import lanes, openmp

I16, I32, I64, F32, F64 = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType(), ir.DoubleType()
POINTER = ir.PointerType()
STORED = {torch.float32: F32, torch.float64: F64, torch.bfloat16: I16, torch.uint8: ir.IntType(8)}


def _like(model: ir.Type, element: ir.Type) -> ir.Type:
    return ir.VectorType(element, model.count) if isinstance(model, ir.VectorType) else element


def _constant(kind: ir.Type, number: float) -> ir.Constant:
    return ir.Constant(kind, [number] * kind.count if isinstance(kind, ir.VectorType) else number)


def _operator(on_integers: str, on_floats: str, swapped: bool = False) -> Callable[["Value", Any], "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        pair, build = self.matched(other), self.build
        a, b = reversed(pair) if swapped else pair
        name = on_integers if isinstance(getattr(a.type, "element", a.type), ir.IntType) else on_floats
        if not name.isidentifier():
            return Value(build, (build.icmp_signed if a.type == I64 else build.fcmp_ordered)(name, a, b))
        # A multiplication and an addition may fuse. Nothing is reordered, and NaN stays NaN.
        return Value(build, getattr(build, name)(a, b, flags=["contract"] * (name == on_floats)))

    return apply


class Value:
    """An integer, a truth, a float or a vector of floats. Integers are divided only if they aren't negative."""

    def __init__(self, build: ir.IRBuilder, raw: ir.Value) -> None:
        self.build, self.raw = build, raw

    def matched(self, other: Any) -> tuple[ir.Value, ir.Value]:
        return self.raw, other.raw if isinstance(other, Value) else _constant(self.raw.type, other)

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", swapped=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", swapped=True)
    __floordiv__, __mod__ = _operator("udiv", ""), _operator("urem", "")
    __and__, __or__ = _operator("and_", ""), _operator("or_", "")
    __lt__, __le__ = _operator("<", "<"), _operator("<=", "<=")
    __gt__, __ge__ = _operator(">", ">"), _operator(">=", ">=")
    equals = _operator("==", "==")

    def is_nan(self) -> "Value":
        return Value(self.build, self.build.fcmp_unordered("uno", self.raw, self.raw))

    def choose(self, if_true: Any, if_false: Any) -> Any:
        if isinstance(if_true, Pointer):
            chosen = self.build.select(self.raw, if_true.raw, if_false.raw)
            return Pointer(self.build, chosen, if_true.dtype)
        pair = if_true.matched(if_false) if isinstance(if_true, Value) else if_false.matched(if_true)[::-1]
        return Value(self.build, self.build.select(self.raw, *pair))

    def at_most(self, limit: Any) -> "Value":
        return (self > limit).choose(limit, self)

    def at_least(self, limit: Any) -> "Value":
        return (self < limit).choose(limit, self)

    def to(self, element: ir.Type) -> "Value":
        """The same number as F32 or F64."""
        kind, build = _like(self.raw.type, element), self.build
        convert = build.sitofp if self.raw.type == I64 else build.fpext if element == F64 else build.fptrunc
        return Value(build, convert(self.raw, kind))

    def spread(self, count: int) -> "Value":
        """A vector with this float in every lane."""
        empty = ir.Constant(ir.VectorType(self.raw.type, count), ir.Undefined)
        first = self.build.insert_element(empty, self.raw, I32(0))
        return Value(
            self.build, self.build.shuffle_vector(first, empty, _constant(_like(empty.type, I32), 0))
        )

    def sum(self) -> "Value":
        """Of a vector's lanes."""
        name, kind = (
            f"llvm.vector.reduce.fadd.v{self.raw.type.count}f32",
            ir.FunctionType(F32, [F32, self.raw.type]),
        )
        function = self.build.module.declare_intrinsic(name, fnty=kind)
        return Value(self.build, self.build.call(function, [F32(0), self.raw], fastmath=["reassoc"]))

    def sqrt(self) -> "Value":
        return Value(
            self.build, self.build.call(self.build.module.declare_intrinsic("llvm.sqrt", [F64]), [self.raw])
        )


class Pointer:
    """A place in a tensor. bfloat16 and uint8 are loaded as float32, and stored from it."""

    def __init__(self, build: ir.IRBuilder, raw: ir.Value, dtype: torch.dtype) -> None:
        self.build, self.raw, self.dtype = build, raw, dtype

    def __add__(self, elements: Any) -> "Pointer":
        offset = elements.raw if isinstance(elements, Value) else I64(elements)
        return Pointer(
            self.build, self.build.gep(self.raw, [offset], source_etype=STORED[self.dtype]), self.dtype
        )

    def load(self, count: int | None = None) -> Value:
        """A vector of `count` floats, by default as many as a register holds; for 0, a single float."""
        build, kind, count = self.build, STORED[self.dtype], lanes() if count is None else count
        raw = build.load(self.raw, typ=ir.VectorType(kind, count) if count else kind, align=1)
        if self.dtype == torch.bfloat16:
            bits = build.zext(raw, _like(raw.type, I32))
            raw = build.bitcast(build.shl(bits, _constant(bits.type, 16)), _like(raw.type, F32))
        elif self.dtype == torch.uint8:
            raw = build.uitofp(raw, _like(raw.type, F32))
        return Value(build, raw)

    def store(self, value: Value) -> None:
        build, kind = self.build, _like(value.raw.type, STORED[self.dtype])
        if self.dtype == torch.bfloat16:
            bits = Value(build, build.bitcast(value.raw, _like(kind, I32)))
            nearest = value.is_nan().choose(0x7FC00000, bits + 0x7FFF + (bits // 0x10000 & 1))
            raw = build.trunc((nearest // 0x10000).raw, kind)
        elif self.dtype == torch.uint8:
            raw = build.fptoui(value.raw, kind)
        else:
            raw = value.to(STORED[self.dtype]).raw
        build.store(raw, self.raw, align=1)

    def prefetch(self) -> None:
        kind = ir.FunctionType(ir.VoidType(), [POINTER, I32, I32, I32])
        function = self.build.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind)
        self.build.call(function, [self.raw, I32(0), I32(2), I32(1)])


class Variable:
    """A value that changes in one of `Code`'s loops."""

    def __init__(self, first: Value) -> None:
        self._build = first.build
        with self._build.goto_entry_block():
            self._slot = self._build.alloca(first.raw.type)
        self.value = first

    @property
    def value(self) -> Value:
        return Value(self._build, self._build.load(self._slot))

    @value.setter
    def value(self, value: Value) -> None:
        self._build.store(value.raw, self._slot)


class Code:
    """The kernel that is being written. Each of `threads` threads runs all of it."""

    def __init__(self, build: ir.IRBuilder) -> None:
        self._build = build
        self.thread, self.threads = (
            Value(build, build.zext(self._call(name, I32), I64))
            for name in ("omp_get_thread_num", "omp_get_num_threads")
        )

    def _call(self, name: str, result: ir.Type) -> ir.Value:
        return self._build.call(
            self._build.module.declare_intrinsic(name, fnty=ir.FunctionType(result, [])), []
        )

    def integer(self, number: Any) -> Value:
        return number if isinstance(number, Value) else Value(self._build, I64(number))

    def floats(self, number: float, count: int | None = None) -> Value:
        """`count` is as for `Pointer.load`."""
        count = lanes() if count is None else count
        return Value(self._build, _constant(ir.VectorType(F32, count) if count else F32, number))

    def range(self, start: Any, stop: Any, step: Any = 1) -> Iterator[Value]:
        build, counter = self._build, Variable(self.integer(start))
        test, body, after = (build.append_basic_block() for _ in range(3))
        build.branch(test)
        build.position_at_end(test)
        build.cbranch((counter.value < stop).raw, body, after)
        build.position_at_end(body)
        yield counter.value
        counter.value += step
        build.branch(test)
        build.position_at_end(after)

    def share(self, count: Any) -> tuple[Value, Value]:
        """The start and stop of this thread's part of so many items."""
        return self.thread * count // self.threads, (self.thread + 1) * count // self.threads

    def when(self, condition: Value) -> contextlib.AbstractContextManager[None]:
        return self._build.if_then(condition.raw)

    def wait_for_all(self) -> None:
        self._call("GOMP_barrier", ir.VoidType())


# LLVM's context is shared by all threads.
_COMPILING = threading.Lock()


@functools.cache
def _compile(body: Callable[..., None], kinds: tuple[Any, ...], fixed: tuple[Any, ...], width: int) -> Any:
    """Returns the function's address, and the engine that must outlive it."""
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [POINTER]), "kernel")
    build = ir.IRBuilder(function.append_basic_block())
    arguments: list[Any] = []
    for number, kind in enumerate(kinds):
        slot = build.gep(function.args[0], [I64(number)], source_etype=I64)
        raw = build.load(slot, typ={int: I64, float: F64}.get(kind, POINTER))
        arguments.append(Value(build, raw) if kind in (int, float) else Pointer(build, raw, kind))
    start = build.append_basic_block()
    build.branch(start)
    build.position_at_end(start)
    body(Code(build), *arguments, **dict(fixed))
    build.ret_void()

    # Loading LLVM takes longer than a small job's kernels would save.
    import llvmlite.binding as llvm

    with _COMPILING:
        for name in ("omp_get_thread_num", "omp_get_num_threads", "GOMP_barrier"):
            llvm.add_symbol(name, ctypes.cast(getattr(openmp(), name), ctypes.c_void_p).value)
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        features = llvm.get_host_cpu_features().flatten() + ",-avx512f" * (width == 8)
        machine = llvm.Target.from_default_triple().create_target_machine(
            llvm.get_host_cpu_name(), features, opt=2, jit=True
        )
        parsed = llvm.parse_assembly(str(module))
        # The kernels are vectorised and unrolled as written, and LLVM's full pipeline would only take time.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        engine = llvm.create_mcjit_compiler(parsed, machine)
        engine.finalize_object()
        return ctypes.c_void_p(engine.get_function_address("kernel")), engine


def kernel(body: Callable[..., None]) -> Callable[..., None]:
    """Turns `body(code, *arguments, **fixed)` into `run(*arguments, **fixed)`.

    Tensors arrive as `Pointer`s, whose layout and extent the caller answers for, and numbers as `Value`s.
    Keywords stay Python's own, and each set of them is compiled once.
    """

    def run(*arguments: Any, **fixed: Any) -> None:
        kinds: tuple[Any, ...] = tuple(getattr(argument, "dtype", type(argument)) for argument in arguments)
        address, _ = _compile(body, kinds, tuple(fixed.items()), lanes())
        packed = struct.pack(
            "".join("d" if kind is float else "q" for kind in kinds),
            *(a.data_ptr() if isinstance(a, torch.Tensor) else a for a in arguments),
        )
        openmp().GOMP_parallel(address, packed, torch.get_num_threads(), 0)

    return run
