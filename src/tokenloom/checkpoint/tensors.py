"""A model's weights and an optimizer's state as named tensors, in and out of safetensors files."""

import json
from collections import deque
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Protocol

import msgspec
import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from tokenloom.checkpoint.format import OPTIMIZER_TENSORS, OPTIMIZER_VALUES, VERSION
from tokenloom.checkpoint.rules import StrPath
from tokenloom.core.errors import DamagedError, InputError, require
from tokenloom.models.lora import ADAPTER_SUFFIXES, LoraLinear
from tokenloom.models.network import is_stock
from tokenloom.storage.atomic import atomic_write
from tokenloom.storage.records import parse_record, read_json

Tensors = dict[str, Tensor]
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer")
_BYTES_PER_MAPPING = 1 << 27


class Optimizer(Protocol):
    """The part of `torch.optim.Optimizer` that training and checkpoints use."""

    param_groups: list[dict[str, Any]]
    state: Any

    def step(self) -> Any: ...

    def load_state_dict(self, state_dict: dict[str, Any]) -> None: ...


class _OptimizerValues(msgspec.Struct):
    groups: list[dict[str, Any]]
    state: dict[str, Any]


def copy_weights(model: nn.Module, share: bool = False) -> Tensors:
    """A copy on the CPU, under the same names whether or not the model is compiled or wrapped.

    With `share`, a tensor that is on the CPU already is not copied, so it must be written before it changes.
    """
    return {_plain(name): _copy(tensor, share) for name, tensor in _own_state(model).items()}


def save_weights(model: nn.Module, path: StrPath) -> None:
    """Write the weights alone to one `.safetensors` file, atomically."""
    with atomic_write(Path(path)) as partial:
        write_tensors(partial, copy_weights(model))


def load_weights(model: nn.Module, path: StrPath) -> None:
    """Load a `.safetensors` file. Each missing, extra or misshapen tensor is named, and none loads."""
    assign_weights(model, read_tensors(Path(path)), str(path))


def assign_weights(model: nn.Module, found: Tensors, path: str) -> None:
    """This empties `found`. A family's network takes one tensor at a time, so that no model is in memory twice."""
    state = _own_state(model, also=found)
    wanted = {_plain(name): tensor for name, tensor in state.items()}
    problems = [f"{name} is missing" for name in wanted if name not in found]
    problems += [f"{name} is not in the model" for name in found if name not in wanted]
    problems += [
        f"{name} has shape {tuple(found[name].shape)}, not {tuple(tensor.shape)}"
        for name, tensor in wanted.items()
        if name in found and found[name].shape != tensor.shape
    ]
    more = [f"and {len(problems) - 12} more"] if len(problems) > 12 else []
    require(not problems, "\n  ".join([f"{path} does not fit the model:", *problems[:12], *more]))
    if not is_stock(unwrap(model)):  # A user's module may do more than copy.
        unwrap(model).load_state_dict({name: found.pop(_plain(name)) for name in state}, strict=False)
    for name in list(found):
        wanted[name].copy_(found.pop(name))


def copy_optimizer(model: nn.Module, optimizer: Optimizer, share: bool = False) -> tuple[Tensors, dict[str, Any]]:
    """A copy of the state, as tensors and as JSON, keyed by parameter name and not by position."""
    names = _names(model, optimizer)
    state = {f"{names[p]}/{key}": value for p in optimizer.state for key, value in optimizer.state[p].items()}
    tensors = {key: _copy(value, share) for key, value in state.items() if isinstance(value, Tensor)}
    groups = [{**group, "params": [names[p] for p in group["params"]]} for group in optimizer.param_groups]
    values = {"groups": groups, "state": {key: value for key, value in state.items() if key not in tensors}}
    try:
        return tensors, json.loads(json.dumps(values, default=float))
    except (TypeError, ValueError) as error:
        raise InputError(f"This optimizer's state is more than tensors and JSON values: {error}.") from None


def load_optimizer(
    model: nn.Module, optimizer: Optimizer, checkpoint: Path, only: Collection[Tensor] | None = None
) -> None:
    """Restore the optimizer from a checkpoint folder; if given, the state of `only` these parameters."""
    values = _optimizer_values(checkpoint)
    names = _names(model, optimizer)
    layout = [[names[p] for p in group["params"]] for group in optimizer.param_groups]
    same = layout == [group.get("params") for group in values.groups]
    require(same, f"The optimizer saved in {checkpoint} has other parameter groups than this one.")
    state: dict[str, dict[str, Any]] = {names[p]: {} for p in (names if only is None else only)}
    stored = read_tensors(checkpoint / OPTIMIZER_TENSORS) | values.state
    for key in list(stored):
        name, _, entry = key.rpartition("/")
        value = stored.pop(key)
        if name in state:  # The clone releases the memory-mapped file, which retention may delete.
            state[name][entry] = value.clone() if isinstance(value, Tensor) else value
    for parameter, name in names.items():  # Fused kernels check no sizes.
        moments = [value for key, value in state.get(name, {}).items() if key in _MOMENTS and value is not None]
        fits = all(getattr(value, "shape", None) == parameter.shape for value in moments)
        require(fits, f"The optimizer saved in {checkpoint} does not fit {name}.")
    try:
        optimizer.load_state_dict({"state": {n: s for n, s in state.items() if s}, "param_groups": values.groups})
    except (KeyError, TypeError, ValueError) as error:  # Only the optimizer, which may be a user's, knows its entries.
        raise DamagedError(f"The optimizer saved in {checkpoint} does not fit this one: {error!r:.200}.") from error


def saved_group(model: nn.Module, checkpoint: Path, name: str) -> set[Tensor]:
    """The model's parameters that the checkpoint's optimizer has in the group of this name."""
    groups = _optimizer_values(checkpoint).groups
    saved = next((group.get("params") for group in groups if group.get("name") == name), None)
    return {p for key, p in unwrap(model).named_parameters() if isinstance(saved, list) and _plain(key) in saved}


def _optimizer_values(checkpoint: Path) -> _OptimizerValues:
    require((checkpoint / OPTIMIZER_VALUES).exists(), f"{checkpoint} was saved without an optimizer.")
    return parse_record(read_json(checkpoint / OPTIMIZER_VALUES), _OptimizerValues, checkpoint / OPTIMIZER_VALUES)


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    """Give at most one entry of `metadata`: safetensors writes several in a random order, so the hash would vary."""
    try:
        safetensors.torch.save_file(dict(tensors), path, metadata or {"tokenloom": str(VERSION)})
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes its files private to the user.


def read_tensors(path: Path) -> Tensors:
    """Memory-mapped tensors. The file is mapped anew for every few, so its pages are let go along with those."""
    require(path.is_file(), f"{path} does not exist.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            version = (file.metadata() or {}).get("tokenloom", "1")
            names = deque(file.keys())
        known = version.isdecimal() and len(version) < 9 and int(version) <= VERSION
        require(known, f"{path} has weights format {version}, newer than this tokenloom. Upgrade tokenloom.")
        tensors: Tensors = {}
        while names:
            with safetensors.safe_open(path, "pt") as file:
                size = 0
                while names and size < _BYTES_PER_MAPPING:
                    name = names.popleft()
                    tensors[name] = file.get_tensor(name)
                    size += tensors[name].nbytes
        return tensors
    except safetensors.SafetensorError as error:
        raise DamagedError(f"{path} is damaged, or not a safetensors file: {error}.") from None


def unwrap(model: nn.Module) -> nn.Module:
    """The module inside `torch.compile` and `DistributedDataParallel`."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(model.module)
    return unwrap(inner) if (inner := getattr(model, "_orig_mod", None)) is not None else model


def _own_state(model: nn.Module, also: Collection[str] = ()) -> Tensors:
    """The tensors that a checkpoint stores. Under LoRA they are those that train, and any in `also`."""
    state = unwrap(model).state_dict()
    if not any(isinstance(module, LoraLinear) for module in model.modules()):
        return state
    trained = {name for name, parameter in unwrap(model).named_parameters() if parameter.requires_grad}
    return {
        name: tensor
        for name, tensor in state.items()
        if name in trained or name.endswith(ADAPTER_SUFFIXES) or _plain(name) in also
    }


def _names(model: nn.Module, optimizer: Optimizer) -> dict[Tensor, str]:
    names: dict[Tensor, str] = {p: _plain(name) for name, p in unwrap(model).named_parameters()}
    inside = all(p in names for group in optimizer.param_groups for p in group["params"])
    require(inside, "The optimizer has parameters that are not the model's.")
    return names


def _plain(name: str) -> str:
    return name.replace("_orig_mod.", "")  # Left by submodules that were compiled one by one.


def _copy(tensor: Tensor, share: bool) -> Tensor:
    return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=not share).contiguous()
