from __future__ import annotations

import contextlib
import operator
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypedDict, TypeVar, cast

import torch

from . import _cpu, _integrations, _loading, _modules
from ._errors import Error, Unsupported
from ._files import PathLike
from ._pool import Pool

Module = TypeVar("Module", bound=torch.nn.Module)


class Stats(TypedDict):
    """Running totals, as in the library's StoreStats."""

    budget_bytes: int
    used_bytes: int
    peak_bytes: int
    bytes_read: int
    bytes_written: int
    disk_bytes: int
    remapped_bytes: int
    stall_seconds: float
    demand_fetches: int
    prefetches: int
    steps: int
    plans: int
    off_plan_accesses: int
    device_peak_bytes: int
    bytes_to_device: int
    bytes_to_host: int
    backend: str
    fallbacks: list[str]


def _bytes(name: str, size: int | str) -> int:
    if isinstance(size, str):
        return _cpu.parse_bytes(size)
    if not hasattr(size, "__index__") or not 0 <= operator.index(size) < 1 << 64:
        raise Error(
            f"Store: {name} is {size}; give a whole number of bytes, or a size like '256MiB'"
        )
    return operator.index(size)


class Store:
    """Holds models that need not fit in memory.

    `budget` bounds its host memory, and `device_budget` its memory on a CUDA `device`. Both are
    bytes, or sizes such as "256MiB". What changes and does not fit goes to `swap_dirs`, which
    training needs and reading a checkpoint does not.
    """

    def __init__(
        self,
        budget: int | str,
        swap_dirs: Sequence[PathLike] | PathLike | None = None,
        device: torch.device | str = "cpu",
        device_budget: int | str | None = None,
    ) -> None:
        folders = [swap_dirs] if isinstance(swap_dirs, str | os.PathLike) else list(swap_dirs or ())
        self._pool = Pool(
            _bytes("budget", budget),
            folders,
            torch.device(device),
            0 if device_budget is None else _bytes("device_budget", device_budget),
        )
        _integrations.install()

    @property
    def device(self) -> torch.device:
        return self._pool.device

    def from_pretrained(self, cls: Any, name: PathLike, /, *args: Any, **kwargs: Any) -> Any:
        """`cls.from_pretrained(name, ...)` of transformers or diffusers, reading no weight yet."""
        if not hasattr(cls, "from_pretrained") or not isinstance(name, str | os.PathLike):
            raise TypeError(
                "from_pretrained: give a model's class and then its name or folder, as in "
                "store.from_pretrained(AutoModel, 'folder'); for other modules, use store.offload"
            )
        if kwargs.get("device_map") is not None:
            raise Unsupported("from_pretrained: the store places the weights; drop device_map")
        _loading.refuse_quantised(Path(name, kwargs.get("subfolder") or ""), kwargs)
        if self._pool.on_cuda:
            is_pipeline = hasattr(cls, "components")
            kwargs["device_map"] = "cuda" if is_pipeline else {"": self.device}
        with _loading.in_place(self._pool):
            loaded = cls.from_pretrained(name, *args, **kwargs)
        result = loaded[0] if isinstance(loaded, tuple) else loaded  # With output_loading_info.
        if not isinstance(result, torch.nn.Module) and not hasattr(result, "components"):
            raise TypeError(f"from_pretrained: a {type(result).__name__} is no model or pipeline")
        parts = [result] if isinstance(result, torch.nn.Module) else result.components.values()
        for part in parts:
            if isinstance(part, torch.nn.Module):
                _modules.offload(self._pool, part, plain_too=self._pool.can_swap)
        return loaded

    def offload(self, module: Module) -> Module:
        """Moves the parameters of any module into the store, in place."""
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"offload: give a torch.nn.Module, and not a {type(module).__name__}")
        _modules.offload(self._pool, module, plain_too=True)
        return module

    def stats(self) -> Stats:
        if self._pool.steps.local.optimized:
            self._pool.steps.finish()
        return cast(Stats, self._pool.native.stats())

    @contextlib.contextmanager
    def timeline(self, path: PathLike) -> Iterator[None]:
        """Writes the block's compute, transfers, stalls and memory to a file for Perfetto."""
        with open(path, "w", encoding="utf-8") as file:
            self._pool.native.start_timeline()
            try:
                yield
            finally:
                file.write(self._pool.native.stop_timeline())
