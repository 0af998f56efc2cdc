"""Compile, for sm_90 and without a GPU, every kernel that the benchmark's shapes launch in bfloat16."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from dinrec.models.ops.dispatch import KernelChoice
from dinrec.models.ops.trials import TRIALS

SHARED_MEMORY = 227 * 1024


def compile_instead(kernel, *arguments, grid, warmup, **options):
    given = dict(zip(kernel.arg_names, arguments, strict=True))
    constants = {p.name: given[p.name] for p in kernel.params if p.is_constexpr or given[p.name] is None}
    signature = {name: "constexpr" if name in constants else mangle_type(value) for name, value in given.items()}
    aligned = {(i,): [["tt.divisibility", 16]] for i, value in enumerate(arguments) if torch.is_tensor(value)}
    compiled = triton.compile(ASTSource(kernel, signature, constants, aligned), GPUTarget("cuda", 90, 32), options)
    assert compiled.metadata.shared <= SHARED_MEMORY
    print(kernel.fn.__module__, kernel.fn.__name__, compiled.metadata.shared, "bytes of shared memory")


JITFunction.run = compile_instead
WIDTHS = [
    ("concat", 64, 80),
    ("outer", 64, 80),
    ("scale", 64, 64),
    ("pool", 64),
    ("top", 5),
    ("dice", 40, 80),
    ("dice", 1, 40),
]
with torch.autocast("cpu", torch.bfloat16):
    for operation, *widths in WIDTHS:
        TRIALS[operation](KernelChoice("gpu"), torch.device("cpu"), *widths)
