"""All that spillway changes in other libraries. Each change passes plain tensors through."""

from __future__ import annotations

import functools
import os
from types import ModuleType
from typing import Any

import safetensors.torch
import torch
import wrapt
from torch.optim import optimizer
from torch.utils import _foreach_utils

from . import _modules, _optimizers, _saving
from ._errors import Unsupported
from ._linear import LinearWeight
from ._loading import in_place, is_loading
from ._plain_data import Data
from ._replace import replace
from ._tensor import Stored
from ._waiting import store_waiting_terms


def _save_safetensors_by_tiles() -> None:
    plain = safetensors.torch.save_file

    @functools.wraps(plain)
    def save_file(tensors: Any, *args: Any, **kwargs: Any) -> None:
        stored = isinstance(tensors, dict) and any(isinstance(t, Stored) for t in tensors.values())
        (_saving.save_file if stored else plain)(tensors, *args, **kwargs)

    replace({plain: save_file})


def _open_archive(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if isinstance(args[0], str | os.PathLike):
        _saving.make_way(args[0])
    return wrapped(*args, **kwargs)


def _run_backward(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    store_waiting_terms(args[0], kwargs.get("accumulate_grad", True))
    return wrapped(*args, **kwargs)


def _refuse_replicas(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    module = args[0] if args else kwargs.get("module")
    if isinstance(module, torch.nn.Module) and _modules.pool_of(module) is not None:
        raise Unsupported(
            "spillway: DistributedDataParallel is not supported, since its buckets would keep "
            "every gradient in memory; train a stored model in one process"
        )
    return wrapped(*args, **kwargs)


def _load_in_place(wrapped: Any, trainer: Any, args: Any, kwargs: Any) -> Any:
    pool = _modules.pool_of(trainer.model)
    if pool is None:
        return wrapped(*args, **kwargs)
    with in_place(pool):
        return wrapped(*args, **kwargs)


def _patch_trainer(module: ModuleType) -> None:
    for name in "_load_from_checkpoint", "_load_best_model", "_load_optimizer_and_scheduler":
        if hasattr(module.Trainer, name):
            wrapt.wrap_function_wrapper(module.Trainer, name, _load_in_place)


def _skip_warm_up(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """On CUDA, it would allocate the model's size."""
    return None if is_loading() else wrapped(*args, **kwargs)


def _patch_warm_up(name: str, module: ModuleType) -> None:
    if hasattr(module, name):
        wrapt.wrap_function_wrapper(module, name, _skip_warm_up)


@functools.cache
def install() -> None:
    torch.Tensor.data = Data()  # type: ignore[assignment]
    torch.nn.modules.module.register_module_parameter_registration_hook(_modules.note_registration)
    torch.nn.modules.module.register_module_module_registration_hook(_modules.note_registration)
    optimizer.register_optimizer_step_pre_hook(_optimizers.before_optimizer)
    optimizer.register_optimizer_step_post_hook(_optimizers.after_optimizer)
    # On CUDA, optimizers choose their kernels by the parameters' type.
    optimizer._foreach_supported_types += [Stored, LinearWeight]
    _foreach_utils._foreach_supported_types += [Stored, LinearWeight]
    _save_safetensors_by_tiles()
    wrapt.wrap_function_wrapper(torch.serialization, "_open_zipfile_writer", _open_archive)
    wrapt.wrap_function_wrapper(torch.autograd, "_engine_run_backward", _run_backward)
    replicas = torch.nn.parallel.DistributedDataParallel
    wrapt.wrap_function_wrapper(replicas, "__init__", _refuse_replicas)
    wrapt.register_post_import_hook(_patch_trainer, "transformers.trainer")
    for module, name in [
        ("transformers.modeling_utils", "caching_allocator_warmup"),
        ("diffusers.models.modeling_utils", "_caching_allocator_warmup"),
    ]:
        wrapt.register_post_import_hook(functools.partial(_patch_warm_up, name), module)
