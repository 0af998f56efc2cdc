"""Compile, for sm_90 and without a GPU, every kernel that the benchmark's shapes launch in bfloat16."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from dinrec.models.ops import attention, dice
from dinrec.models.ops.dispatch import using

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
with using("gpu"), torch.autocast("cpu", torch.bfloat16):
    cpu = torch.device("cpu")
    attention.concat_trial(cpu, 64, 80)
    attention.outer_trial(cpu, 64, 80)
    attention.scale_trial(cpu, 64, 64)
    attention.pool_trial(cpu, 64)
    attention.top_trial(cpu, 5)
    dice.dice_trial(cpu, 40, 80)
    dice.dice_trial(cpu, 1, 40)
