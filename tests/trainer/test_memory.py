"""What a run does about memory. The machines here are imagined; benchmarks/memory.py measures the real one."""

import re
import shlex
import tomllib
from types import SimpleNamespace

import pytest
import torch
from helpers import flags, outcome, tiny
from pretrained import from_base, save_tiny, theirs

from tokenloom import InputError, ModelConfig, TokenloomError, TrainConfig, train
from tokenloom.checkpoint.save import Snapshot
from tokenloom.models.family import count_parameters, resolve_model
from tokenloom.storage.run_folder import RunFolder
from tokenloom.tasks.base import Overrides
from tokenloom.trainer import checkpointer, loop, worker
from tokenloom.trainer.setup import defaults, machine
from tokenloom.trainer.setup.memory import Device, estimate_memory
from tokenloom.trainer.setup.prepare import resolve_run

CPU = Device(is_gpu=False, memory=64e9)
BRIEF = {"train.steps": 3, "schedule.warmup_steps": 0, "model.context": 16, "samples.tokens": 0}


@pytest.fixture
def resolved(tmp_path, corpus):
    """The settings that a new run of a named size would store."""

    def resolve(size, changes=None):
        given = {"data.path": corpus, "tokenizer.kind": "byte", "model.size": size, "model.context": 1024}
        config = TrainConfig().override(given | {"model.vocab_size": 32768} | (changes or {}))
        return resolve_run(config, RunFolder(tmp_path), Overrides()).config

    return resolve


@pytest.fixture
def imagine(monkeypatch):
    def imagine(memory, gpus=0, gpu_memory=0):
        monkeypatch.setattr(machine, "total_memory", lambda: memory)
        monkeypatch.setattr(machine, "count_cores", lambda: 8)
        monkeypatch.setattr(machine, "_count_accelerators", lambda _: gpus)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=gpu_memory))
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)

    return imagine


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    for family in ("llama", "gpt2"):
        save_tiny(folder / family, family)
        narrow = save_tiny(folder / f"{family}-bfloat16", family)
        theirs(narrow).bfloat16().save_pretrained(narrow)
    return folder


def stored(run):
    return tomllib.loads((run / "config.toml").read_text())["train"]


def test_the_estimate_counts_the_tensors_that_a_run_keeps(tmp_path, corpus):
    context = train(tiny(tmp_path, corpus, BRIEF | {"model.width": 64}))
    parts = estimate_memory(context.config, CPU).parts
    weights = sum(p.nbytes for p in context.model.parameters())
    state = sum(tensor.nbytes for each in context.optimizer.state.values() for tensor in each.values())
    assert parts["weights"] == weights and parts["gradient sums"] == 2 * weights
    assert parts["optimizer state"] == pytest.approx(state, rel=0.01)
    assert parts["checkpoint"] == pytest.approx(weights + state, rel=0.01)


def test_micro_batches_are_sized_for_the_device_and_not_for_the_workers(resolved, imagine):
    def choice(size, **changes):
        chosen = resolved(size, changes).train
        return chosen.batch_size, chosen.micro_batch_size, chosen.recompute

    imagine(512e9)
    assert choice("125m") == (64, 2, False)
    imagine(512e9, gpus=8, gpu_memory=80e9)
    assert choice("125m") == (64, 8, False)
    batch_size, roomy, _ = choice("1b")
    assert 8 <= roomy <= batch_size / 8 and choice("1b", workers=1)[1] == roomy
    imagine(512e9, gpus=1, gpu_memory=40e9)
    assert 1 <= choice("1b")[1] < roomy
    imagine(512e9, gpus=1, gpu_memory=32e9)
    assert choice("1b", **{"train.micro_batch_size": 8})[2] and not choice("125m")[2]


def test_as_many_workers_start_as_fit(resolved, imagine):
    counts = []
    for memory in (8e9, 24e9, 64e9):
        imagine(memory)
        config = resolved("125m")
        counts.append(machine.choose_workers(config))
        assert machine.memory_demand(config).share < 1
    assert counts[0] == 1 < counts[1] < counts[2] == 8


@pytest.mark.parametrize(
    ("hardware", "size", "changes", "remedy"),
    [
        ((16e9,), "125m", {"workers": 8}, "--workers"),
        ((16e9,), "125m", {"train.micro_batch_size": 64, "train.recompute": False}, "--train.recompute true"),
        ((8e9,), "1b", {}, "--model.size"),
        ((512e9, 1, 12e9), "350m", {"train.micro_batch_size": 32}, "each GPU.*--train.micro-batch-size"),
        ((8e9, 1, 80e9), "1b", {}, "this machine.*--model.size"),
    ],
)
def test_a_run_that_will_not_fit_is_told_what_would(resolved, imagine, hardware, size, changes, remedy):
    imagine(*hardware)
    with pytest.raises(InputError, match=remedy) as refusal:
        resolved(size, changes)
    advice = dict(re.findall(r"--(\S+) (\S+)", str(refusal.value).splitlines()[0]))
    advice = {key: {"true": True, "false": False}.get(value, value) for key, value in advice.items()}
    assert machine.memory_demand(resolved(size, changes | advice)).share <= machine.USABLE_MEMORY
    assert machine.memory_demand(resolved(size, changes | {"check_memory": False})).share > 1


def test_a_dry_run_that_will_not_fit_builds_nothing(corpus, command, imagine, monkeypatch):
    imagine(1e8)
    monkeypatch.setattr("tokenloom.trainer.dry_run.WorkerState", None)
    status, _, error = command(*flags(None, corpus), "--dry-run")
    assert status == 2 and "of the 0.1 GB of this machine" in error
    status, shown, _ = command(*flags(None, corpus), "--check-memory", "false", "--dry-run")
    assert status == 0 and "GB weights" in shown and "not measured" in shown


@pytest.mark.parametrize("step", [0, 3])
def test_the_advice_after_running_out_of_memory_works(tmp_path, corpus, command, monkeypatch, finished_run, step):
    def train_step(state, batches, real=loop.train_step):
        return real(state, batches) if state.context.step < step else bytearray(1 << 60)

    with monkeypatch.context() as patch, pytest.raises(TokenloomError, match="Out of memory") as raised:
        patch.setattr(loop, "train_step", train_step)
        train(tiny(tmp_path / "run", corpus, {"checkpoint.every": 2}))
    recomputing, smaller = re.findall("`tokenloom (.*?)`", str(raised.value).replace("NEW_FOLDER", f"{tmp_path}/new"))
    assert command(*shlex.split(smaller), "--workers", 1)[0] == 0
    assert stored(tmp_path / ("new" if step else "run"))["micro_batch_size"] == 1
    if step:
        assert command(*shlex.split(recomputing), "--workers", 1)[0] == 0
        assert outcome(tmp_path / "run") == outcome(finished_run)


@pytest.mark.parametrize(("base", "rank"), [("llama", 0), ("llama", 2), ("gpt2", 0), ("gpt2", 2)])
def test_recomputing_may_change_on_resume_as_it_changes_no_bit(tmp_path, corpus, bases, base, rank):
    changes = from_base(bases / base) | BRIEF | {"lora.rank": rank, "lora.dropout": 0.2 if rank else 0.0}
    train(tiny(tmp_path / "plain", corpus, changes))
    train(tiny(tmp_path / "run", corpus, changes | {"stop_at": 1}))
    context = train(tiny(tmp_path / "run", corpus, changes | {"train.recompute": True}))
    assert context.config.train.recompute is True and stored(tmp_path / "plain")["recompute"] is False
    assert outcome(tmp_path / "run") == outcome(tmp_path / "plain")


@pytest.mark.parametrize(
    ("base", "is_large", "gpus", "changes", "expected"),
    [
        ("llama-bfloat16", True, 0, {}, "bfloat16"),
        ("llama-bfloat16", False, 0, {}, "float32"),
        ("llama", True, 0, {}, "float32"),
        ("gpt2-bfloat16", True, 0, {}, "float32"),
        ("gpt2", False, 1, {}, "bfloat16"),
        ("llama", False, 1, {"train.precision": "float32"}, "float32"),
        ("llama-bfloat16", True, 1, {"lora.rank": 0}, None),
    ],
)
def test_the_dtype_of_a_base(tmp_path, corpus, bases, imagine, monkeypatch, base, is_large, gpus, changes, expected):
    imagine(64e9, gpus, 80e9)
    if is_large:
        monkeypatch.setattr(defaults, "_MIN_BFLOAT16_BASE_ON_CPU", 0)
    config = tiny(tmp_path, corpus, from_base(bases / base) | BRIEF | {"lora.rank": 2, "device": None} | changes)
    assert resolve_run(config, RunFolder(tmp_path), Overrides()).config.train.base_dtype == expected


def test_a_lora_stored_without_a_base_dtype_stays_float32(tmp_path, corpus, bases, monkeypatch):
    config = tiny(tmp_path, corpus, from_base(bases / "llama-bfloat16") | BRIEF | {"lora.rank": 2})
    with monkeypatch.context() as older:
        older.setattr(defaults, "_choose_base_dtype", lambda config, _: config)
        train(config.override({"stop_at": 1}))
    assert "base_dtype" not in stored(tmp_path)
    monkeypatch.setattr(defaults, "_MIN_BFLOAT16_BASE_ON_CPU", 0)
    assert {p.dtype for p in train(config).model.parameters()} == {torch.float32}


def test_a_base_dtype_needs_a_lora(tmp_path, corpus):
    with pytest.raises(InputError, match="base_dtype is for a LoRA"):
        train(tiny(tmp_path, corpus, {"train.base_dtype": "bfloat16"}))


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_large_model_on_a_cpu_is_saved_without_a_copy(tmp_path, corpus, finished_run, monkeypatch, workers):
    addresses, saved_in_time = set(), []

    def write(snapshot, folder, real=Snapshot.write):
        addresses.update(t.data_ptr() for t in (*snapshot.weights.values(), *snapshot.optimizer[0].values()))
        return real(snapshot, folder)

    def watch(context):
        saved_in_time.append(context.step == 1 or (tmp_path / f"checkpoints/step-{context.step - 1:08}").exists())

    monkeypatch.setattr(checkpointer, "MAX_SNAPSHOT_ON_CPU", 0)
    monkeypatch.setattr(Snapshot, "write", write)
    context = train(tiny(tmp_path, corpus, {"workers": workers, "checkpoint.every": 1}), callbacks=[watch])
    state = [tensor for each in context.optimizer.state.values() for tensor in each.values()]
    assert {tensor.data_ptr() for tensor in (*context.model.parameters(), *state)} <= addresses
    assert all(saved_in_time) and outcome(tmp_path) == outcome(finished_run)


def test_a_kernel_that_is_not_deterministic_is_refused_in_one_line(tmp_path, corpus):
    def objective(model, batch):
        torch.use_deterministic_algorithms(True)
        try:
            torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
        finally:
            torch.use_deterministic_algorithms(False)

    with pytest.raises(InputError, match=r"^This architecture \(gpt, .* needs put_, .*--train.exact false\.$"):
        train(tiny(tmp_path, corpus), objective=objective)


def test_local_ranks_cannot_share_one_gpu(monkeypatch):
    monkeypatch.setattr(worker, "pick_device", torch.device)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    assert worker.worker_device("cuda:3", 0).index == 3
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert worker.worker_device("cuda", 1).index == 1
    with pytest.raises(InputError, match="all 2 ranks of this machine on one GPU"):
        worker.worker_device("cuda:0", 1)


@pytest.mark.parametrize("rank", [8, 16])
def test_a_lora_of_a_1b_llama_plans_for_little_more_than_its_weights(rank):
    shape = {"layers": 16, "width": 2048, "heads": 32, "kv_heads": 8, "mlp_width": 8192, "vocab_size": 128256}
    model = resolve_model(ModelConfig(context=256, **shape))
    config = TrainConfig(model=model).override({"lora.rank": rank, "train.base_dtype": "bfloat16"})
    chosen = defaults._choose_batches(config, CPU, length=256, usual_tokens=4096)
    assert (chosen.train.micro_batch_size, chosen.train.recompute) == (1, True)
    assert estimate_memory(chosen, CPU).peak < 1.25 * 2 * count_parameters(model) + 1e9
