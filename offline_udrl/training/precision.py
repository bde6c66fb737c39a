"""Training in bf16, which keeps only 8 bits of each number, without rounding the outputs that feed a loss."""

import contextlib
import functools
import logging
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from offline_udrl.core.errors import UserError
from offline_udrl.policies.policy import Networks
from offline_udrl.policies.vision import Vision

log = logging.getLogger(__name__)

NARROW = 32  # a layer with fewer outputs than this is taken for an output layer, and is cheap to compute twice
_ONEDNN_MATMUL = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]


def choose_device(name: str, worker: int = 0) -> torch.device:
    """Unless one GPU is named, the workers take the GPUs in turn."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() and _has_kernels() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UserError(f"compute.device={name}, but torch finds no such GPU. Use compute.device=cpu.")
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", worker % torch.cuda.device_count())
    return device


@functools.cache
def _has_kernels() -> bool:
    """A build of torch sees GPUs that are too old for it, and fails only at its first operation on one."""
    built = [int(match[1]) for name in torch.cuda.get_arch_list() if (match := re.match(r"(?:sm|compute)_(\d+)", name))]
    major, minor = torch.cuda.get_device_capability()
    if 10 * major + minor < min(built, default=0):
        log.warning("this build of torch is too new for the %s, so the CPU trains", torch.cuda.get_device_name())
        return False
    return True


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware multiplies in bf16. Where it is only emulated, it is many times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))


def choose_precision(setting: str, device: torch.device) -> str:
    """Resolve `train.precision` to "bf16" or "fp32"."""
    return setting if setting != "auto" else "bf16" if has_bf16(device) else "fp32"


@contextlib.contextmanager
def configure_arithmetic() -> Iterator[None]:
    """Inside the block, denormals are flushed to zero, and fp32 products use the fastest exact kernels.

    The moments of dead units decay into denormal numbers, which many CPUs handle a hundred times slower.

    Torch gives a CPU's fp32 products to MKL, which keeps to AVX2 on an AMD CPU and takes twice as long as oneDNN. It
    gives them to oneDNN if that is allowed to round to bf16, so we allow it wherever oneDNN turns out not to round.
    """
    with contextlib.ExitStack() as stack:
        if _is_onednn_exact():
            stack.enter_context(_set_fp32_precision(_ONEDNN_MATMUL, "bf16"))
        torch.set_flush_denormal(True)
        stack.callback(torch.set_flush_denormal, False)
        yield


@functools.cache
def _is_onednn_exact() -> bool:
    if torch.cpu.get_capabilities().get("amx_bf16") or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    finer = torch.full((256, 256), 1 + 2**-20)
    with _set_fp32_precision(_ONEDNN_MATMUL, "bf16"):
        return torch.equal(finer @ torch.eye(256), finer)


@contextlib.contextmanager
def _set_fp32_precision(backend: Any, precision: str) -> Iterator[None]:
    previous, backend.fp32_precision = backend.fp32_precision, precision
    try:
        yield
    finally:
        backend.fp32_precision = previous


def autocast(device: torch.device, bf16: bool) -> contextlib.AbstractContextManager[Any]:
    """Return a context that computes in bf16 on `device` if `bf16` is set, and otherwise does nothing."""
    # A weight that was cached under `no_grad` would get no gradient from its later uses.
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False) if bf16 else contextlib.nullcontext()


def find_output_layers(networks: Networks) -> set[nn.Linear]:
    """Each network's last linear layer, and any other that is narrow or as wide as the policy's output."""
    outputs = set()
    for network in networks.values():
        layers = [layer for layer in network.modules() if type(layer) is nn.Linear]
        outputs |= {
            layer for layer in layers if layer.out_features < NARROW or layer.out_features == networks.head.width
        }
        outputs |= set() if isinstance(network, Vision) else set(layers[-1:])
    return outputs


def keep_outputs_in_fp32(networks: Networks) -> None:
    """Make the output layers of `networks` return unrounded values under bf16 autocast."""
    for layer in find_output_layers(networks):
        layer.forward = functools.partial(_forward, layer)  # type: ignore[method-assign]


def _forward(layer: nn.Linear, x: Tensor) -> Tensor:
    if not torch.is_autocast_enabled(x.device.type):
        return nn.Linear.forward(layer, x)
    if x.ndim == 2:
        return multiply_unrounded(x, layer.weight.T, layer.bias)
    return multiply_unrounded(x.reshape(-1, layer.in_features), layer.weight.T, layer.bias).view(*x.shape[:-1], -1)


def multiply_unrounded(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`x @ weight + bias` in fp32, from bf16 operands. Both are matrices, or both are stacks of them.

    A bf16 product is summed in fp32 and then rounded. Taking the rounded result off inside a second product gives back
    what the rounding lost. That takes under half the time of an output layer in fp32.
    """
    x, weight = x.bfloat16(), weight.bfloat16()
    rounded = torch.mm(x, weight) if x.ndim == 2 else torch.bmm(x, weight)
    rounding_error = (torch.addmm if x.ndim == 2 else torch.baddbmm)(
        rounded.detach(), x.detach(), weight.detach(), beta=-1
    )
    return rounded + (rounding_error.float() if bias is None else bias + rounding_error)
