"""Two simulated accelerators, "sim:0" and "sim:1", with CUDA's rules and real numbers.

A tensor there is an ordinary `Tensor` or `Parameter` whose memory is really the host's. Every kernel runs on the CPU,
after a check that its tensors share a device, and each copy between devices is counted. A back end cannot be removed
from PyTorch again, so tests call `install` in a process of their own.
"""

import ctypes
import multiprocessing
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache

import torch
from torch.utils import backend_registration

AVAILABLE = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")
aten, CPU = torch.ops.aten, torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "set_", "is_set_to"}
_tally = Counter()
_address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Accelerator(getattr(backend_registration, "_DummyBackendModule", object)):
    """What `torch.cuda` is to CUDA. `asked` holds the devices on which a real one would have opened a context."""

    free, total, cached = 8 * 10**9, 8 * 10**9, 0
    asked = set()

    def device_count(self):
        return 2

    def mem_get_info(self, device):
        self.asked.add(str(device))
        return self.free, self.total

    def memory_reserved(self, device):
        return self.cached

    def memory_allocated(self, device):
        return 0

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


def _on(device, host):
    """A tensor on `device` over the memory of `host`, which it keeps alive."""
    capsule = torch.utils.dlpack.to_dlpack(host if host.numel() else host.new_empty(1))
    address = _address_in(capsule, b"dltensor")
    (ctypes.c_int32 * 2).from_address(address + 8)[:] = 12, device.index or 0  # DLPack's "other device"
    tensor = torch._C._from_dlpack(capsule)
    if (tensor.shape, tensor.stride()) == (host.shape, host.stride()):
        return tensor
    return aten.as_strided.default.redispatch(CPU, tensor, host.shape, host.stride())


def _host(tensor):
    """The same memory, seen from the CPU."""
    if tensor.is_cpu:
        return tensor
    host, storage = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu"), tensor.untyped_storage()
    if tensor.numel():
        memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), host.device, storage.nbytes())
        host.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
    return host


def _become(tensor, host):
    new = _on(tensor.device, host).untyped_storage()
    return aten.set_.source_Storage_storage_offset.redispatch(CPU, tensor, new, 0, host.shape, host.stride())


def _count(source, target):
    if source.device != target:
        way = "to_device" if source.is_cpu else "to_host" if target.type == "cpu" else "between"
        _tally.update({way: 1, f"bytes_{way}": source.numel() * source.itemsize})


def _device_of(op, tensors):
    """As on CUDA, only a number or an index may stay on the CPU."""
    device = next(each.device for each in tensors if not each.is_cpu)
    for each in (each for each in tensors if each.device != device and (each.ndim or not each.is_cpu)):
        if op not in ("index", "_index_put_impl_") or not each.is_cpu or each is tensors[0] or each.is_floating_point():
            raise RuntimeError(f"Expected all tensors to be on the same device in {op}: {device} and {each.device}")
        if op != "index":  # which has made its own copy by now
            _count(each, device)
    return device


def _mapped(change, value):
    if isinstance(value, list | tuple):
        return type(value)([_mapped(change, each) for each in value])
    return change(value) if isinstance(value, torch.Tensor) else value


def _kernel(op, *args, **kwargs):
    name = op.__name__.partition(".")[0]
    if name in VIEWS:
        return op.redispatch(CPU, *args, **kwargs)
    if name == "resize_":
        return args[0] if list(args[0].shape) == args[1] else _become(args[0], _host(args[0]).new_empty(args[1]))
    if name == "_copy_from":
        _count(args[0], args[1].device)
        _host(args[1]).copy_(_host(args[0]))
        return args[1]
    if name == "_local_scalar_dense":
        _count(args[0], torch.device("cpu"))
    given = {}

    def forth(tensor):
        given[id(host := _host(tensor))] = tensor
        return host

    args, options = _mapped(forth, args), {key: _mapped(forth, value) for key, value in kwargs.items()}
    device = kwargs.get("device") or _device_of(name, list(given.values()))
    result = op(*args, **options | ({"device": "cpu"} if "device" in kwargs else {}))

    def back(host):
        if (own := given.get(id(host))) is None:
            return _on(device, host)
        return own if own.shape == host.shape else _become(own, host)

    return _mapped(back, result)


@cache
def install():
    """Add the two devices to this process, for good."""
    backend_registration._setup_privateuseone_for_python_backend("sim", Accelerator())
    torch.accelerator.empty_cache = lambda: None  # there is no allocator to ask
    library = torch.library.Library("_", "IMPL")
    library.fallback(_kernel, "PrivateUse1")
    library.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    return library


@contextmanager
def copies():
    """Counts "to_device", "to_host" and "between" in the block, and "bytes_" of each. `.item()` is a copy."""
    before, during = _tally.copy(), Counter()
    yield during
    during.update(_tally - before)


def spread(network_config):
    """A `device_map` for a Llama-like model: the later blocks and the final norm on the second device."""
    layers = network_config.num_hidden_layers
    blocks = {f"model.layers.{layer}": f"sim:{2 * layer // layers}" for layer in range(layers)}
    head = "sim:0" if network_config.tie_word_embeddings else "sim:1"
    return {
        "model.embed_tokens": "sim:0",
        "model.rotary_emb": "sim:0",
        **blocks,
        "model.norm": "sim:1",
        "lm_head": head,
    }


def _start():
    torch.set_num_threads(1)
    install()


def process():
    """An executor whose one process has the devices."""
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    return ProcessPoolExecutor(1, context, _start)
