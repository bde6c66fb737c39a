"""Making ordinary code that calls `torch.randn` or `np.random` depend on our seeds alone."""

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

_NORMAL, _UNIFORM = np.random.Generator.standard_normal, np.random.Generator.random
_DRAWS: dict[Any, Any] = {
    torch.randn: _NORMAL,
    torch.randn_like: _NORMAL,
    torch.rand: _UNIFORM,
    torch.rand_like: _UNIFORM,
}


@contextlib.contextmanager
def seed_global_generators(*stream: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators of torch, NumPy and Python for the block, and leave the caller's as they were."""
    gpus = [device] if device and device.type == "cuda" else []
    numpy_state, python_state = np.random.get_state(), random.getstate()
    with torch.random.fork_rng(devices=gpus):
        reseed(*stream, gpus=bool(gpus))
        try:
            yield
        finally:
            np.random.set_state(numpy_state)
            random.setstate(python_state)


def reseed(*stream: int, gpus: bool = False) -> None:
    """Seed the global generators of torch, NumPy, Python and, with `gpus`, CUDA from the integers `stream`."""
    seed = int(np.random.SeedSequence(stream).generate_state(1)[0])
    (torch.manual_seed if gpus else torch.default_generator.manual_seed)(seed)
    np.random.seed(seed)
    random.seed(seed)


def is_stochastic(function: Callable[[], Any]) -> bool:
    """Return whether calling `function` draws from the global generator of torch, NumPy or Python."""

    def draw_numbers() -> tuple[float, ...]:
        return torch.rand(1).item(), np.random.random(), random.random()

    with seed_global_generators(0):
        baseline = draw_numbers()
    with seed_global_generators(0):
        function()
        return draw_numbers() != baseline


class RowByRow(TorchFunctionMode):
    """Within it, `torch.randn`, `torch.rand` and their `_like` forms draw each row from its own episode's generator.

    That applies where the first size is `rows`. Rows past the last generator are padding, and get a constant.
    """

    def __init__(self, rngs: Sequence[np.random.Generator], rows: int) -> None:
        super().__init__()
        self.rngs, self.rows = rngs, rows

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _DRAWS and not kwargs.get("generator"):
            result = function(*args, **kwargs | {"generator": _UNUSED})  # for its shape, type and device
            if result.shape[:1] == (self.rows,):
                drawn = np.array([_DRAWS[function](rng, result.shape[1:]) for rng in self.rngs])
                result.fill_(0.5)[: len(drawn)] = torch.from_numpy(drawn)
                return result
        return function(*args, **kwargs)


_UNUSED = torch.Generator()
