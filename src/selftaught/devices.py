"""Choosing a device, and setting it up to run fast."""

import ctypes
import functools
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import psutil
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from selftaught.errors import require, unknown


def pick_device(name: str | None) -> torch.device:
    """Return the named device, or the best one present."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0  # an old driver counts but cannot run
    present = {"cuda": gpus, "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    if name in (None, "auto"):
        return torch.device(next(kind for kind, count in present.items() if count))
    kind, _, index = str(name).partition(":")
    if kind not in present or not (index or "0").isdigit():
        raise unknown("device", str(name), [*present, "auto"])
    require(int(index or 0) < present[kind], f"PyTorch sees no device {name!r} here. Leave --device out.")
    return torch.device(str(name))


def best_precision(device: torch.device) -> str:
    """Return the narrowest arithmetic that the device does in hardware."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    if device.type == "cpu":
        return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"
    return "fp16"


def pixel_budget(device: torch.device) -> int:
    """Estimate how many pixels of images a training batch can hold, taking two views through a ResNet-50."""
    return torch.cuda.get_device_properties(device).total_memory // 4000 if device.type == "cuda" else 2**21


def memory(device: torch.device) -> int:
    """Return the bytes that training may fill. On a CPU that is half, which leaves room for the decoded images."""
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().total // 2


@contextmanager
def tuned(device: torch.device) -> Iterator[None]:
    """Set the device up for repeated work on fixed shapes, inside the block.

    TF32 is off, because losses and embeddings need true fp32. `mixed_precision` narrows the networks.
    """
    _keep_freed_memory()
    cudnn = torch.backends.cudnn
    before = cudnn.benchmark, cudnn.allow_tf32, torch.get_float32_matmul_precision()
    cudnn.benchmark, cudnn.allow_tf32 = True, False
    torch.set_float32_matmul_precision("highest")
    try:
        with torch.cuda.device(device if device.type == "cuda" else -1):
            yield
    finally:
        cudnn.benchmark, cudnn.allow_tf32 = before[:2]
        torch.set_float32_matmul_precision(before[2])


@contextmanager
def mixed_precision(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Run the networks inside the block in `dtype`, by autocast."""
    with ExitStack() as stack:
        if dtype != torch.float32:
            stack.enter_context(torch.autocast(device.type, dtype, cache_enabled=False))  # a graph cannot hold a cache
        if (device.type, dtype) == ("cpu", torch.bfloat16):
            # Plain products train two to five times as fast as the fused attention. The switch is not only CUDA's.
            narrow = torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp
            stack.callback(narrow, torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed())
            narrow(True)
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        yield


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the weights made inside, and leave the caller's random numbers as they were."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


@functools.cache
def _keep_freed_memory() -> None:
    """Stop glibc from handing each large tensor back to the kernel, or every step would fault its pages in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)
