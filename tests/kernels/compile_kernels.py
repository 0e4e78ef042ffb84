"""Compile the Triton kernels for a compute capability, such as 90, without a GPU, and launch none.

Print each kernel's name and its bytes of shared memory. Run it in a new process, without the interpreter.
"""

import sys
from types import SimpleNamespace

import torch
from torch.func import vmap
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from bench.kernels.deferred_norm import materialize_tensors
from bench.kernels.routing import KernelRouter
from bench.models.architectures.blocks import make_basic_block

target, run_kernel = GPUTarget("cuda", int(sys.argv[1]), 32), JITFunction.run
driver.set_active(SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target))


def compile_only(function, *arguments, grid, warmup):
    kernel = run_kernel(function, *arguments, grid=grid, warmup=True)
    assert kernel.asm["cubin"]
    print(f"{function.module}.{function.__name__}", kernel.metadata.shared)


def apply_per_image_layers(images, kernel, scale):
    convolved = torch.conv2d(images, kernel, None, (2, 2), (1, 1), (1, 1), 1)
    return materialize_tensors(torch.nn.functional.relu(torch.nn.functional.group_norm(convolved, 8, scale, scale)))


JITFunction.run = compile_only
# The largest tiles, and the smallest, for which Triton specializes each argument that equals 1.
for dtype, image_count, image_size, channels in (
    (torch.float32, 32, 16, 128),
    (torch.bfloat16, 32, 16, 128),
    (torch.float32, 1, 2, 8),
):
    shapes = (2, image_count, channels, image_size, image_size), (2, channels, channels, 3, 3), (2, channels)
    tensors = [torch.zeros(shape, requires_grad=True) for shape in shapes]
    block, batch = make_basic_block(channels, channels, 1, torch.nn.BatchNorm2d), tensors[0][0]
    with KernelRouter(defer_norms=True), torch.autocast("cpu", torch.bfloat16, dtype == torch.bfloat16):
        outputs = vmap(apply_per_image_layers)(*tensors), block(batch.to(dtype, memory_format=torch.channels_last))
    sum(output.sum() for output in outputs).backward()
