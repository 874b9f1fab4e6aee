"""Pretend CUDA GPUs, which compute on the CPU and note what a real one would refuse.

A tensor is on a GPU if its storage is marked with one. A graph records operators and replays them on the same memory,
so whatever Python did during its capture is left out, as in a real one. Kernels, Triton and NCCL are not checked.
"""

import traceback
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import torch._dynamo  # it looks for GPUs as it loads, and must find the real ones
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"}
SIZED_BY_VALUES = {"nonzero", "unique", "bincount", "masked_select"}
FROM_PYTHON = {"tensor", "as_tensor", "new_tensor"}
UNCHECKED = {"__set__", "_parse_to", "_has_compatible_shallow_copy_type", "device", "backward", "untyped_storage"}
MEMORY = 16 * 10**9


def tensors_in(value):
    if isinstance(value, Tensor):
        return [value]
    return [tensor for item in value for tensor in tensors_in(item)] if isinstance(value, list | tuple) else []


def gpu_of(tensor):
    """The number of the tensor's GPU, or None on the host."""
    with torch._C.DisableTorchFunction():
        is_sparse = tensor.is_sparse  # it has no storage, and only the host makes one
    return None if is_sparse else getattr(tensor.untyped_storage(), "gpu", None)


class Stream:
    def __init__(self, gpu):
        self.gpu = gpu

    def wait_stream(self, other):
        pass


class Graph(TorchDispatchMode):
    def __init__(self, cuda):
        super().__init__()
        self.cuda, self.calls = cuda, []
        cuda.graphs.add(self)
        cuda.captures += 1

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if not (operator.is_view or torch.Tag.inplace_view in operator.tags):
            named = {name: self.pinned(value) for name, value in (kwargs or {}).items()}
            self.calls.append((operator, self.pinned(args), named, self.pinned(tensors_in(result))))
        return result

    def pinned(self, value):
        """The same memory, in the shape that it has now."""
        if isinstance(value, list | tuple):
            return [self.pinned(item) for item in value]
        return value.detach() if isinstance(value, Tensor) else value

    def replay(self):
        self.cuda.replays += 1
        with torch._C.DisableTorchFunction(), torch.no_grad():
            for operator, args, kwargs, outputs in self.calls:
                for output, fresh in zip(outputs, tensors_in(operator(*args, **kwargs)), strict=False):
                    if output.data_ptr() != fresh.data_ptr():
                        output.copy_(fresh)

    def reset(self):
        self.calls = None
        self.cuda.graphs.discard(self)


class PretendCuda(TorchFunctionMode):
    """Two GPUs. `faults` lists what went wrong, and `graphs` holds those not yet destroyed."""

    def __init__(self):
        super().__init__()
        self.faults, self.graphs = [], set()
        self.captures = self.replays = self.current = 0
        self.capturing, self.sync_mode, self.default_stream = False, 0, None
        self.card, self.built_for = (8, 6), ["sm_75", "sm_80", "sm_90", "sm_100", "sm_120", "compute_120"]
        self.free, self.reserved, self.allocated = MEMORY, 0, 0

    def fault(self, what):
        callers = [frame for frame in traceback.extract_stack() if frame.filename != __file__]
        self.faults.append(f"{what} at {' < '.join(f'{f.filename}:{f.lineno}' for f in callers[:-4:-1])}")

    def wait(self, what):
        """The host waits for the GPU."""
        if self.sync_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        if self.capturing:
            self.fault(f"{what} in a capture")

    def number(self, device):
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device or "cuda")
        return None if device.type != "cuda" else self.current if device.index is None else device.index

    def put(self, result, gpu):
        for tensor in tensors_in(result) if gpu is not None else ():
            tensor.untyped_storage().gpu = gpu
            if tensor.dtype == torch.float64:
                self.fault("float64, which Apple's GPUs lack,")
        return result

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name in UNCHECKED:
            return function(*args, **kwargs)
        if name == "__get__":
            return self.attribute(function, args[0])
        if name == "pin_memory":
            return args[0]
        if name in ("to", "cpu", "cuda"):
            return self.move(args[0], *(args[1:] if name == "to" else [name]), **kwargs)
        tensors = tensors_in([args, list(kwargs.values())])
        gpus = {gpu_of(tensor) for tensor in tensors} - {None}
        gpu = min(gpus, default=None)
        if gpus:
            self.check(name, args, tensors, gpus)
        if kwargs.get("device") is not None:
            gpu = self.number(kwargs["device"])
            kwargs = kwargs if gpu is None else kwargs | {"device": "cpu"}
        result = function(*args, **kwargs)
        if name in FROM_PYTHON and gpu is not None and not gpus & {gpu_of(tensor) for tensor in tensors_in(args[-1])}:
            self.wait("a copy")
            result = result.clone()
        return result if name == "copy_" else self.put(result, gpu)

    def attribute(self, getter, tensor):
        name, gpu = getter.__self__.__name__, gpu_of(tensor)
        if name == "device" and gpu is not None:
            return torch.device("cuda", gpu)
        return self.put(getter(tensor), gpu) if name == "grad" else getter(tensor)

    def move(self, tensor, *args, **kwargs):
        gpu = origin = gpu_of(tensor)
        if kwargs.get("device") is not None:
            args = kwargs.pop("device"), *args
        if args and isinstance(args[0], Tensor):
            gpu = gpu_of(args[0])
        elif args and isinstance(args[0], str | torch.device):
            gpu = self.number(args[0])
            args = args if gpu is None else ("cpu", *args[1:])
        result = tensor.to(*args, **kwargs)
        if gpu != origin:
            if self.capturing or not kwargs.get("non_blocking"):
                self.wait("a copy")
            result = result.clone()
        return self.put(result, gpu)

    def check(self, name, args, tensors, gpus):
        on_host = any(gpu_of(tensor) is None and tensor.ndim and tensor.numel() for tensor in tensors)
        if name in ("numpy", "__array__"):
            self.fault("NumPy of a tensor on a GPU")
        elif name in READS | SIZED_BY_VALUES:
            self.wait(f"a read by {name}")
        if name in ("__getitem__", "__setitem__"):
            index = args[1] if isinstance(args[1], tuple) else args[1:2]
            masked = any(tensor.dtype == torch.bool for tensor in tensors_in(index))
            if gpu_of(args[0]) is None and any(gpu_of(tensor) is not None for tensor in tensors_in(index)):
                self.fault("mixed devices in an index")
            elif on_host or masked or any(isinstance(part, list) for part in index):
                self.wait("an index that needs the host")
        elif name == "copy_":
            if on_host:
                self.wait("a copy")
        elif (on_host or len(gpus) > 1) and name != "__deepcopy__":
            self.fault(f"mixed devices in {name}")
        if name.startswith("adaptive_"):
            sizes = list(zip(args[0].shape[-2:], torch.as_tensor(args[1]).expand(2).tolist(), strict=True))
            if any(old % new for old, new in sizes) and any(new % old for old, new in sizes):
                self.fault("pooling by sizes that do not divide, which Apple's GPUs lack,")

    @contextmanager
    def capture(self, graph, stream=None):
        self.default_stream = self.default_stream or Stream(self.current)
        if (stream or self.default_stream).gpu != self.current:
            self.fault("a capture on another GPU's stream")
        if self.graphs != {graph}:
            self.fault("a graph that outlived its stage")
        self.capturing = True
        try:
            with graph:
                yield
        finally:
            self.capturing = False

    @contextmanager
    def selecting(self, device):
        before = self.current
        self.current = before if device == -1 else self.number(device)
        try:
            yield
        finally:
            self.current = before

    def stand_ins(self):
        """What takes the place of the functions of `torch.cuda`."""
        return {
            "is_available": lambda: True,
            "_lazy_init": lambda: None,
            "device_count": lambda: 2,
            "current_device": lambda: self.current,
            "device": self.selecting,
            "get_arch_list": lambda: self.built_for,
            "get_device_capability": lambda device=None: self.card,
            "get_device_name": lambda device=None: "Pretend GPU",
            "get_device_properties": lambda device=None: SimpleNamespace(total_memory=MEMORY),
            "is_bf16_supported": lambda including_emulation=True: True,
            "mem_get_info": lambda device=None: (self.free, MEMORY),
            "memory_reserved": lambda device=None: self.reserved,
            "memory_allocated": lambda device=None: self.allocated,
            "manual_seed": lambda seed: None,
            "get_rng_state": lambda device=None: torch.zeros(16, dtype=torch.uint8),
            "set_rng_state": lambda state, device=None: None,
            "get_sync_debug_mode": lambda: self.sync_mode,
            "set_sync_debug_mode": lambda mode: setattr(self, "sync_mode", mode),
            "Stream": lambda device=None: Stream(self.number(device)),
            "current_stream": lambda device=None: Stream(self.number(device)),
            "stream": lambda stream: self.selecting(stream.gpu),
            "is_current_stream_capturing": lambda: self.capturing,
            "CUDAGraph": lambda: Graph(self),
            "graph": self.capture,
        }


@contextmanager
def pretending():
    """Inside the block, PyTorch sees two GPUs. Leaving it fails the test if they have a fault or a graph left."""
    cuda = PretendCuda()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("USE_HUB_KERNELS", "NO")  # transformers would download kernels for these GPUs
        for name, stand_in in cuda.stand_ins().items():
            patch.setattr(torch.cuda, name, stand_in)
        with cuda:
            yield cuda
    assert not cuda.faults, "\n".join(dict.fromkeys(cuda.faults))
    assert not cuda.graphs, "a graph that outlived its stage"
