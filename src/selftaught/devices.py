"""Choosing a device, and setting it up to run fast."""

import ctypes
import functools
import platform
import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import psutil
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from selftaught.console import warn
from selftaught.errors import require, unknown

# PyTorch's random numbers and switches belong to the whole process, so threads take turns with them.
_TURN = threading.RLock()
_warn_once = functools.cache(warn)


def pick_device(name: str | None) -> torch.device:
    """Return the named device, or the best one present that this PyTorch can drive."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0  # an old driver counts but cannot run
    present = {"cuda": gpus, "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    if name in (None, "auto"):
        best = torch.device(next(kind for kind, count in present.items() if count))
        if obstacle := _obstacle(best):
            _warn_once(f"{obstacle} Until then, the CPU does the work.")
            return torch.device("cpu")
        return best
    kind, _, index = str(name).partition(":")
    if kind not in present or not (index or "0").isdigit():
        raise unknown("device", str(name), [*present, "auto"])
    require(int(index or 0) < present[kind], f"PyTorch sees no device {name!r} here. Leave --device out.")
    device = torch.device(str(name))
    obstacle = _obstacle(device)
    require(not obstacle, f"{obstacle} Or use --device cpu.")
    return device


def _obstacle(device: torch.device) -> str | None:
    """Say why the installed PyTorch cannot be trusted with a device that it sees, or return None if it can."""
    if device.type == "mps" and torch.__version__ < "2.14":
        return f"PyTorch {torch.__version__} gives wrong gradients on Apple's GPUs. Install 2.14 or later."
    if device.type == "cuda" and not _has_kernels(device):
        build = "its cu126 build" if torch.cuda.get_device_capability(device) < (7, 5) else "a build for a newer CUDA"
        return f"This PyTorch has no kernels for the {torch.cuda.get_device_name(device)}. Get {build} at pytorch.org."
    return None


def _has_kernels(device: torch.device) -> bool:
    """Tell whether PyTorch was built for this GPU. Trying it out would make every process claim memory on it.

    Machine code (sm) runs on later cards of the same generation, and portable code (compute) on any later card.
    """
    card = torch.cuda.get_device_capability(device)
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    built = [(kind, (int(major), int(minor))) for kind, major, minor in targets]  # AMD's builds have none
    return not built or any(least <= card and (kind == "compute" or least[0] == card[0]) for kind, least in built)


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
    if device.type != "cuda":
        return psutil.virtual_memory().total // 2
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)  # the driver counts it as taken
    return torch.cuda.mem_get_info(device)[0] + cached


@contextmanager
def free_to_train() -> Iterator[None]:
    """Inside the block, the caller's `no_grad`, `inference_mode` and autocast are lifted, and other threads wait."""
    with _TURN, torch.inference_mode(False), torch.enable_grad(), ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


@contextmanager
def tuned(device: torch.device) -> Iterator[None]:
    """Set the device up for repeated work on fixed shapes, inside the block.

    TF32 is off, because losses and embeddings need true fp32. `mixed_precision` narrows the networks.
    """
    _keep_freed_memory()
    with _TURN, _true_fp32(), torch.cuda.device(device if device.type == "cuda" else -1), ExitStack() as stack:
        stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        torch.backends.cudnn.benchmark = True
        yield


@contextmanager
def _true_fp32() -> Iterator[None]:
    """Turn TF32 off inside the block, by PyTorch's new switches and by its old ones.

    Parts of PyTorch still read the old ones, and that raises an error unless the two kinds agree.
    """
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    switches = backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn
    with ExitStack() as stack:
        for switch in switches:
            stack.callback(_restore_precision, switch, switch.fp32_precision)
            switch.fp32_precision = "ieee"
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        try:
            allowed = cudnn.allow_tf32
        except RuntimeError:  # it disagrees with the new switches, which are off
            allowed = True
        stack.callback(setattr, cudnn, "allow_tf32", allowed)
        torch.set_float32_matmul_precision("highest")
        cudnn.allow_tf32 = False
        cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"  # the line above has unset them
        yield


def _restore_precision(switch: Any, precision: str) -> None:
    """Give a switch its earlier value. If it may have inherited that from a broader switch, it does so again."""
    switch.fp32_precision = "none"
    if switch.fp32_precision != precision:
        switch.fp32_precision = precision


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
    with _TURN, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def reseed(device: torch.device, seed: int) -> None:
    """Seed the random numbers of the CPU and of `device`, and of no other GPU."""
    torch.default_generator.manual_seed(seed)
    if device.type in ("cuda", "mps"):
        torch.get_device_module(device.type).manual_seed(seed)


@functools.cache
def _keep_freed_memory() -> None:
    """Stop glibc from handing each large tensor back to the kernel, or every step would fault its pages in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)
