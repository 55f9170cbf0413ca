"""Triton compiles without a device, so Liger's kernel can be built here for each GPU."""

from collections import defaultdict

import pytest
import torch

from trl_zvp.heads import liger

triton = pytest.importorskip("triton", reason="Liger installs on Linux only")
TYPES = {torch.float16: "*fp16", torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int64: "*i64"}
TYPES |= {int: "i32", float: "fp32"}


@pytest.mark.parametrize(
    ("capability", "dtype"),
    [(75, torch.float16), (80, torch.bfloat16), (90, torch.bfloat16)],
    ids=["T4", "A100", "H100"],
)
def test_the_kernel_compiles_as_our_head_launches_it(tmp_path, monkeypatch, capability, dtype):
    from liger_kernel.ops import fused_linear_cross_entropy as ops
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    kernel, launch = ops.liger_cross_entropy_kernel, {}
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(ops, "liger_cross_entropy_kernel", defaultdict(lambda: launch.update))
    # Qwen3's vocabulary, which sets the size of the kernel's blocks.
    hidden, weight = torch.zeros(2, 8, dtype=dtype), torch.zeros(151_936, 8, dtype=dtype)
    liger.loss_and_gradient(hidden, weight, torch.tensor([0, 1]), True)

    constants = {p.name: launch[p.name] for p in kernel.params if p.is_constexpr or launch[p.name] is None}
    signature = {
        name: "constexpr" if name in constants else TYPES[getattr(launch[name], "dtype", type(launch[name]))]
        for name in kernel.arg_names
    }
    built = triton.compile(
        ASTSource(kernel, signature, constants),
        target=GPUTarget("cuda", capability, 32),
        options={"num_warps": launch["num_warps"]},
    )
    assert constants["HAS_GRADIENTS"] and signature["X_ptr"] == TYPES[dtype]
    assert f".target sm_{capability}" in built.asm["ptx"] and built.asm["cubin"]
    assert built.metadata.shared <= 48 * 1024  # what every one of them gives a block
