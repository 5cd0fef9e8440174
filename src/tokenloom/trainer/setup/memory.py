"""An estimate of a worker's peak memory, from the resolved settings alone. `benchmarks/memory.py` checks it."""

from dataclasses import dataclass, replace

from tokenloom.config.resolved import resolve_batching
from tokenloom.config.train import TrainConfig
from tokenloom.models.config import DEFAULT_TARGETS
from tokenloom.models.family import MAX_LOGITS, Shape, get_family
from tokenloom.robot.vision.config import SMALL_ENCODER
from tokenloom.tasks.select import get_task

MAX_SNAPSHOT_ON_CPU = 10_000_000
"""With more trained parameters than this, a checkpoint on a CPU is written without a copy."""

_PROCESS_BYTES = 350e6
_COMPILER_BYTES = 150e6  # Activation checkpointing imports the compiler.
_KERNEL_BYTES = 150e6  # The fused kernels import numba and LLVM.
_CUDA_HOST_BYTES = 1.5e9  # What CUDA's libraries add to a process.
_CUDA_DEVICE_BYTES = 1.5e9  # The context, and the workspaces of cuBLAS and NCCL.
_IMAGE_ENCODER_BYTES = 2.5e9  # About what ResNet-50 takes, with the activations of a default micro-batch.
_FRAGMENTATION = 1.15  # An allocator cannot fill every gap that a freed tensor leaves.
_MUON_MATRICES = 16  # Muon works on stacks of four matrices, and holds four stacks at once.


@dataclass(frozen=True)
class Device:
    """All that an automatic choice may know of a device."""

    is_gpu: bool
    memory: float
    has_bfloat16: bool = False
    """Whether its bfloat16 matmuls are fast."""

    def autocasts(self, config: TrainConfig) -> bool:
        is_faster = self.has_bfloat16 and (self.is_gpu or config.train.kernels == "fused")
        return config.train.precision == "bfloat16" or (config.train.precision == "auto" and is_faster)


@dataclass(frozen=True)
class Estimate:
    """The bytes that one worker needs."""

    parts: dict[str, float]
    """What its device holds at the peak, by name."""
    host: float
    """All that it needs of the machine's memory. On a CPU, that is the sum of the parts."""

    @property
    def peak(self) -> float:
        return sum(self.parts.values())


@dataclass(frozen=True)
class _Sizes:
    """Numbers of parameters."""

    total: int
    trained: int
    embeddings: int
    """Those of the token embeddings and the output layer, if they train."""
    table: int
    """Those of the token embeddings, which are taken to be the largest tensor."""
    muon: int


def estimate_memory(config: TrainConfig, device: Device, workers: int = 1, rank: int = 0) -> Estimate:
    """Rank 0 needs the most, since it writes the checkpoints. The size of a user's own network is not known."""
    if config.model.kind is None:
        return Estimate({"process": _PROCESS_BYTES}, _PROCESS_BYTES)
    sizes = _count_parameters(config)
    optimizer = 4 * sizes.muon + 8 * (sizes.trained - sizes.muon)
    own_optimizer = optimizer / workers
    if rank == 0 and sizes.embeddings:  # Tensors are sharded whole, and it gets the largest.
        own_optimizer = max(own_optimizer, 8 * sizes.table + max(0, sizes.trained / workers - sizes.table) * 4)
    parts = {
        "process": _CUDA_DEVICE_BYTES if device.is_gpu else _PROCESS_BYTES,
        "weights": _weight_bytes(config, sizes),
        "gradient sums": (8 if config.train.exact else 4) * sizes.trained,
        "optimizer state": own_optimizer,
        **_step_bytes(config, device, sizes, workers),
    }
    if config.train.recompute and not device.is_gpu:
        parts["process"] += _COMPILER_BYTES
    if config.train.kernels == "fused":
        parts["process"] += _KERNEL_BYTES
    if config.vision.encoder not in (None, SMALL_ENCODER):
        parts["image encoder"] = _IMAGE_ENCODER_BYTES

    snapshot = 4 * sizes.trained + optimizer if rank == 0 else own_optimizer
    if device.is_gpu:
        # A new model is built on the host. Stored weights pass through it a few tensors at a time.
        loading = 4 * (sizes.table if config.init else sizes.total)
        return Estimate(parts, _PROCESS_BYTES + _CUDA_HOST_BYTES + max(snapshot, loading))
    if sizes.trained > MAX_SNAPSHOT_ON_CPU:  # Only the state of the other ranks is copied.
        snapshot = optimizer - own_optimizer if rank == 0 else 0
    parts["checkpoint"] = snapshot
    return Estimate(parts, sum(parts.values()))


def micro_batch_bytes(config: TrainConfig, device: Device) -> float:
    """The activations and the logits of one micro-batch whose examples are of full length."""
    return _FRAGMENTATION * _activation_bytes(config, device) + _logit_bytes(config, device)


def _count_parameters(config: TrainConfig) -> _Sizes:
    model = config.model
    family = get_family(config.model.kind)
    shape = Shape.of(config.model)
    total = family.count_parameters(model)
    table = shape.vocab_size * family.embedding_width(model)
    if rank := config.lora.rank:
        # An adapter has `rank` parameters for each input and output: four layers of attention, and three of the MLP.
        block = rank * (8 * shape.width + 3 * (shape.width + family.mlp_width(model)))
        adapters = shape.layers * block * len(config.lora.targets) // len(DEFAULT_TARGETS)
        return _Sizes(total + adapters, adapters, 0, table, 0)
    hidden = family.count_parameters(replace(model, vocab_size=None))
    return _Sizes(total, total, total - hidden, table, hidden if config.optimizer.kind == "muon" else 0)


def _weight_bytes(config: TrainConfig, sizes: _Sizes) -> float:
    return 4 * sizes.trained + (2 if config.train.base_dtype == "bfloat16" else 4) * (sizes.total - sizes.trained)


def _step_bytes(config: TrainConfig, device: Device, sizes: _Sizes, workers: int) -> dict[str, float]:
    """What a step allocates and frees again. Many small tensors make room for one another, as do a few large ones."""
    shape, family = Shape.of(config.model), get_family(config.model.kind)
    activations = _activation_bytes(config, device)
    gradients = 4 * (sizes.trained - sizes.embeddings)
    if device.autocasts(config):  # The bfloat16 copies of float32 weights are kept for the backward pass.
        activations += 2 * (sizes.trained if config.train.base_dtype == "bfloat16" else sizes.total)
    # The backward pass frees activations as it makes gradients. Float sums keep those of the last micro-batch.
    backward = max(activations, gradients) if config.train.exact else activations + gradients
    muon = 4 * _MUON_MATRICES * shape.width * family.mlp_width(config.model) if sizes.muon else 0
    update = gradients / workers + muon
    # The gradient of tied embeddings is the sum of two. Several workers exchange the new weights in one buffer.
    tables = 4 * sizes.embeddings
    large = max(_logit_bytes(config, device) + tables, 2 * tables, tables + 4 * sizes.trained * (workers > 1))
    return {"activations and gradients": _FRAGMENTATION * max(backward, update), "logits and buffers": large}


def _activation_bytes(config: TrainConfig, device: Device) -> float:
    shape = Shape.of(config.model)
    layer = get_family(config.model.kind).layer_activations(config.model) * (2.5 if device.autocasts(config) else 4)
    # With activation checkpointing, each block keeps its input, and one block has its activations and their gradients.
    # On a CPU, those inputs lie scattered in the heap, and the gaps between them add about three blocks.
    checkpointed = 4 * shape.width * shape.layers + min(shape.layers, 2 if device.is_gpu else 5) * layer
    per_token = checkpointed if config.train.recompute else layer * shape.layers
    return per_token * _micro_batch_tokens(config)


def _logit_bytes(config: TrainConfig, device: Device) -> float:
    """One chunk of float32 log-probabilities, their gradient, and that of the logits."""
    logits = _micro_batch_tokens(config) * Shape.of(config.model).vocab_size
    on_cpu = MAX_LOGITS["cpu"] // (2 if config.train.base_dtype == "bfloat16" else 1)
    return 3 * 4 * min(logits, MAX_LOGITS["gpu"] if device.is_gpu else on_cpu)


def _micro_batch_tokens(config: TrainConfig) -> int:
    batching = resolve_batching(config)
    examples = min(batching.micro_batch_size, batching.batch_size)
    return examples * get_task(config.data.kind).sequences_per_example * batching.context
