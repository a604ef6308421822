"""Fills in what Python code expects of `torch.cuda`, of `torch.mps`, or of another accelerator's module."""

import time
import types
import warnings
from collections import defaultdict
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
import torch.cuda.nccl
import torch.distributed.distributed_c10d as c10d
from torch.utils._pytree import tree_map_only

from tests.support.standin import native

_DROPOUT_STATES = defaultdict(torch.Generator)


def pose_as(name, cards):
    functions = _device_functions(name, cards)
    if name == "standin":
        _register_module(name, functions)
        return
    vars(getattr(torch, name)).update(functions)
    _add_storages(name)
    if name == "cuda":
        _pose_as_cuda()
    else:
        _pose_as_mps()


def allocated_bytes():
    return torch.accelerator.memory_allocated()


def _register_module(name, functions):
    module = types.ModuleType(f"torch.{name}")
    vars(module).update(functions)
    torch._register_device_module(name, module)
    torch.utils.generate_methods_for_privateuse1_backend()


def _device_functions(name, cards):
    """What `torch.cuda` offers, in terms of torch's generic streams and events."""
    current = torch._C._accelerator_getDeviceIndex
    generators = tuple(map(torch.ops.standin.generator, range(cards)))

    def index(device=None):
        found = device if device is None or isinstance(device, int) else torch.device(device).index
        return current() if found is None else found

    def set_device(device):
        if index(device) >= 0:
            torch._C._accelerator_setDeviceIndex(index(device))
            torch.empty(0, device=name)  # This opens a context, from CUDA 12 on.

    class Stream(torch.Stream):
        def __new__(cls, device=None, priority=0):
            return torch.Stream(torch.device(name, index(device)), priority=priority)

    class Event(torch.Event):
        def __new__(cls, enable_timing=False, blocking=False, interprocess=False):
            return torch.Event(name, enable_timing=enable_timing)  # A stream takes no subclass.

    class Current(torch.accelerator.device_index):
        def __init__(self, device):
            super().__init__(index(device))

    @contextmanager
    def on_stream(stream):
        """CUDA's own puts the current card's stream back at its end, which opens a context there."""
        with stream or nullcontext():
            yield
        if stream:
            set_device(current())

    def nothing(*_, **__):
        return None

    return {
        **dict.fromkeys(("init", "_lazy_init", "empty_cache"), nothing),
        **dict.fromkeys(("is_available", "is_bf16_supported"), lambda *_, **__: True),
        **dict.fromkeys(("_is_in_bad_fork", "is_current_stream_capturing"), lambda: False),
        "is_initialized": lambda: bool(native.library.touched_devices()),
        "device_count": lambda: cards,
        "current_device": current,
        "set_device": set_device,
        "device": Current,
        "synchronize": lambda device=None: torch._C._accelerator_synchronizeDevice(index(device)),
        "Stream": Stream,
        "Event": Event,
        "stream": on_stream,
        "set_stream": torch._C._accelerator_setStream,
        "current_stream": lambda device=None: torch._C._accelerator_getStream(index(device)),
        "default_stream": lambda device=None: torch.Stream(0, index(device), torch.Stream(name).device_type),
        "default_generators": generators,
        "manual_seed": lambda seed: generators[current()].manual_seed(seed),
        "manual_seed_all": lambda seed: [generator.manual_seed(seed) for generator in generators],
        "get_rng_state": lambda device=None: generators[index(device)].get_state(),
        "set_rng_state": lambda state, device=None: generators[index(device)].set_state(state),
        "get_amp_supported_dtype": lambda: [torch.float16, torch.bfloat16],
        "memory_allocated": torch.accelerator.memory_allocated,
        "max_memory_allocated": torch.accelerator.max_memory_allocated,
        "reset_peak_memory_stats": torch.accelerator.reset_peak_memory_stats,
    }


def _add_storages(name):
    """The CPU build leaves out these two branches for torch's own devices."""
    of_torch = torch._C.StorageBase

    def new(cls, *args, **kwargs):
        if torch.device(kwargs.get("device") or "cpu").type != name:
            return of_torch.__new__(cls, *args, **kwargs)
        return torch.empty(args or (0,), dtype=torch.uint8, **kwargs).untyped_storage()

    def resize_(storage, size):
        if storage.device.type != name:
            return of_torch.resize_(storage, size)
        torch.ops.standin.resize_storage(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage), size)
        return storage

    torch.UntypedStorage.__new__, torch.UntypedStorage.resize_ = staticmethod(new), resize_


@native.Listener
def _warn(cause):
    if cause != b"event":  # CUDA's debug mode is silent on events.
        warnings.warn("called a synchronizing CUDA operation", stacklevel=2)


def _pose_as_cuda():
    class Nccl(c10d.ProcessGroupGloo):
        Options = types.SimpleNamespace

        def __init__(self, store, rank, size, options):
            super().__init__(store, rank, size, options._timeout)

    c10d.ProcessGroupNCCL, c10d._NCCL_AVAILABLE = Nccl, True
    card = types.SimpleNamespace(name="Stand-in", major=7, minor=0, total_memory=2**34, multi_processor_count=1)
    torch.cuda._sleep = lambda cycles: time.sleep(cycles / 2e10)
    torch.cuda.set_sync_debug_mode = lambda mode: native.library.listen_with(_warn if mode == "warn" else None)
    torch.cuda.nccl.version = lambda: (2, 27, 0)
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = lambda *_: 0
    torch.cuda.memory_reserved = torch.accelerator.memory_allocated
    torch.cuda.max_memory_reserved = torch.accelerator.max_memory_allocated
    torch.cuda.get_device_properties = lambda device=None: card
    torch.cuda._exchange_device = torch._C._accelerator_exchangeDevice
    torch.cuda._maybe_exchange_device = torch._C._accelerator_maybeExchangeDevice
    torch.cuda.mem_get_info = _free_and_total_bytes
    runtime = types.SimpleNamespace(cudaHostRegister=native.library.pin, cudaHostUnregister=native.library.unpin)
    torch.cuda.cudart = lambda: runtime
    torch._C._host_emptyCache = torch._C._accelerator_emptyHostCache = native.library.empty_pinned_cache
    for kind in ("lstm", "gru"):
        setattr(torch._VF, kind, partial(_like_cudnn, getattr(torch._VF, kind)))


def _free_and_total_bytes(device=None):
    capacity = native.library.get_capacity()
    return capacity - allocated_bytes(), capacity


def _like_cudnn(rnn, inputs, *arguments):
    """cuDNN's dropout has a state that no one can read. It takes a seed from the card whenever that was seeded."""
    if not inputs.is_cuda:
        return rnn(inputs, *arguments)
    dropout, trains = arguments[-4:-2] if arguments[0][0].is_cuda else arguments[-3:-1]  # The latter is packed.
    state = _DROPOUT_STATES[inputs.device.index]
    if trains and dropout and native.library.was_seeded_since_last_asked(inputs.device.index):
        state.manual_seed(inputs.new_empty((), dtype=torch.int64).random_().item())
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(state.get_state())
        outputs = rnn(inputs.cpu(), *tree_map_only(torch.Tensor, torch.Tensor.cpu, arguments))
        state.set_state(torch.get_rng_state())
    return tuple(output.to(inputs.device) for output in outputs)


def _pose_as_mps():
    from lightning.fabric.accelerators import MPSAccelerator

    torch.backends.mps.is_available = torch.backends.mps.is_built = lambda: True
    MPSAccelerator.is_available = staticmethod(lambda: True)  # It also asks for an ARM processor.
    # torch's own would look for a Metal kernel.
    torch.nn.functional.scaled_dot_product_attention = _attention


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -torch.inf)
    return torch._scaled_dot_product_attention_math(query, key, value, attn_mask, dropout_p, is_causal, **options)[0]
