import copy
import itertools
import json
import typing

import pytest
import torch

from tokenloom import InputError, ScheduleKind, get_scheduler
from tokenloom.schedules.curves import Kind

pytestmark = pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")


def optimizer(*rates):
    return torch.optim.SGD([{"params": [torch.zeros(1, requires_grad=True)], "lr": lr} for lr in rates or [1.0]])


def trace(scheduler, count):
    rates = []
    for _ in range(count):
        rates.append(scheduler.optimizer.param_groups[0]["lr"])
        scheduler.step()
    return rates


def curve(kind, warmup, total, count, **options):
    return trace(get_scheduler(kind, optimizer(), warmup, total, **options), count)


COSINE = [0.5, 1, 1, 0.9657, 0.8682, 0.7222, 0.55, 0.3778, 0.2318, 0.1343, 0.1, 0.1, 0.1]
LINEAR = [0.5, 1, 1, 0.8875, 0.775, 0.6625, 0.55, 0.4375, 0.325, 0.2125, 0.1, 0.1, 0.1]
# Ten steps with a warm-up of two and a floor of 0.1, and three steps past the end.
TABLE = [
    ("cosine", {}, COSINE),
    ("cosine_with_warmup", {}, COSINE),
    (
        "cosine_with_warmup",
        {"cycles": 1.5},
        [0.5, 1, 1, 0.7222, 0.2318, 0.1343, 0.55, 0.9657, 0.8682, 0.3778, 0.1, 0.1, 0.1],
    ),
    ("cosine_with_restarts", {}, [0.5, 1, 1, 0.55, 1, 0.55, 1, 0.55, 1, 0.55, 0.1, 0.1, 0.1]),
    ("linear_with_warmup", {}, LINEAR),
    (
        "linear_with_warmup",
        {"clip_floor": True, "start_at_zero": True},
        [0, 0.5, 1, 0.875, 0.75, 0.625, 0.5, 0.375, 0.25, 0.125, 0.1, 0.1, 0.1],
    ),
    ("polynomial_with_warmup", {}, LINEAR),
    (
        "polynomial_with_warmup",
        {"power": 2},
        [0.5, 1, 1, 0.7891, 0.6063, 0.4516, 0.325, 0.2266, 0.1563, 0.1141, 0.1, 0.1, 0.1],
    ),
    ("constant_with_warmup", {}, [0.5] + [1] * 12),
    ("inverse_sqrt", {}, [0.5, 1, 1, 0.8165, 0.7071, 0.6325, 0.5774, 0.5345, 0.5, 0.4714, 0.4472, 0.4264, 0.4082]),
    ("warmup_stable_decay", {}, [0.5, 1, 1, 1, 1, 1, 1, 1, 0.7, 0.4, 0.1, 0.1, 0.1]),
    (
        "warmup_stable_decay",
        {"stable_steps": 4, "decay": "cosine"},
        [0.5, 1, 1, 1, 1, 1, 1, 0.8682, 0.55, 0.2318, 0.1, 0.1, 0.1],
    ),
    (
        "warmup_stable_decay",
        {"decay_steps": 0.4, "decay": "1-sqrt"},
        [0.5, 1, 1, 1, 1, 1, 1, 0.55, 0.3636, 0.2206, 0.1, 0.1, 0.1],
    ),
    ("warmup_stable_decay", {"stable_steps": 2, "decay_steps": 2}, [0.5, 1, 1, 1, 1, 0.55] + [0.1] * 7),
]


@pytest.mark.parametrize(("kind", "options", "expected"), TABLE)
def test_written_out_rates(kind, options, expected):
    for name in (kind, ScheduleKind(kind)):
        assert curve(name, 2, 10, 13, min_lr_ratio=0.1, **options) == pytest.approx(expected, abs=1e-4)


def test_the_enum_the_settings_and_the_table_name_the_same_eight():
    assert set(ScheduleKind) == set(typing.get_args(Kind)) == {kind for kind, *_ in TABLE} and len(ScheduleKind) == 8


def test_cosine_alone_needs_no_warm_up_and_ends_on_a_hundredth():
    rates = trace(get_scheduler("cosine", optimizer(), total_steps=100), 300)
    assert rates[0] == 1 and set(rates[100:]) == {0.01}
    assert all(before > after for before, after in itertools.pairwise(rates[:101]))  # No flat last stretch.


def test_restarts_never_miss_a_step():
    for cycles, length in itertools.product(range(2, 50), (3, 7, 10)):
        rates = curve("cosine_with_restarts", 0, cycles * length, cycles * length, cycles=cycles)
        assert rates[::length] == [1] * cycles


@pytest.mark.parametrize(
    ("kind", "ours", "name", "theirs"),
    [
        ("cosine", {}, "cosine", {}),
        ("cosine_with_warmup", {"cycles": 1.5}, "cosine", {"num_cycles": 1.5}),
        ("cosine_with_warmup", {"min_lr_ratio": 0.1, "clip_floor": False}, "cosine_with_min_lr", {"min_lr_rate": 0.1}),
        ("cosine_with_restarts", {}, "cosine_with_restarts", {"num_cycles": 4}),
        ("linear_with_warmup", {}, "linear", {}),
        ("polynomial_with_warmup", {"power": 3}, "polynomial", {"power": 3, "lr_end": 0}),
        ("constant_with_warmup", {}, "constant_with_warmup", {}),
        ("inverse_sqrt", {}, "inverse_sqrt", {}),
        *(
            (
                "warmup_stable_decay",
                {"decay_steps": 30, "decay": shape},
                "warmup_stable_decay",
                {"num_decay_steps": 30, "decay_type": shape},
            )
            for shape in ("linear", "cosine", "1-sqrt")
        ),
    ],
)
def test_classic_curves_equal_transformers(kind, ours, name, theirs):
    import transformers

    expected = trace(transformers.get_scheduler(name, optimizer(), 7, 100, theirs), 101)
    classic = {"start_at_zero": True, "clip_floor": True, "min_lr_ratio": 0}
    assert curve(kind, 7, 100, 101, **classic | ours) == pytest.approx(expected, abs=1e-12)


def test_it_is_a_real_scheduler_that_scales_each_group_and_tells_its_phase():
    scheduler = get_scheduler("warmup_stable_decay", optimizer(1.0, 0.1), warmup_steps=2, total_steps=6, decay_steps=2)
    assert isinstance(scheduler, torch.optim.lr_scheduler.LRScheduler) and scheduler.get_last_lr() == [0.5, 0.05]
    scheduler.optimizer.add_param_group({"params": [torch.zeros(1, requires_grad=True)], "lr": 2.0})
    phases = [(scheduler.phase, scheduler.step())[0] for _ in range(7)]
    assert phases == ["warmup"] * 2 + ["stable"] * 2 + ["decay"] * 2 + ["done"]
    assert scheduler.get_last_lr() == pytest.approx([0.01, 0.001, 0.02])


@pytest.mark.parametrize("kind", ScheduleKind)
@pytest.mark.parametrize(
    "order", ["build optimizer state", "build state optimizer", "optimizer build state", "build state"]
)
@pytest.mark.parametrize("rate", [float, torch.tensor])
def test_the_first_resumed_update_has_the_right_rate_in_any_order(kind, order, rate):
    whole = get_scheduler(kind, optimizer(rate(0.5)), 3, 10, start_at_zero=True)
    stale = copy.deepcopy(whole.optimizer.state_dict())  # Its rate is that of step 0.
    trace(whole, 8)
    state, fresh = json.loads(json.dumps(whole.state_dict())), optimizer(rate(0.5))
    for action in order.split():
        if action == "build":
            resumed = get_scheduler(kind, fresh, 3, 10, start_at_zero=True)
        elif action == "optimizer":
            fresh.load_state_dict(stale)
        else:
            resumed.load_state_dict(state)
    for _ in range(2):
        assert 0 < float(fresh.param_groups[0]["lr"]) == pytest.approx(float(whole.get_last_lr()[0]))
        resumed.step(), whole.step()


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("cosin", 1, 10), {}, "Did you mean cosine?"),
        (("linear_with_warmup", None, 10), {}, "needs warmup_steps"),
        (("linear_with_warmup", 1, None), {}, "needs total_steps"),
        (("cosine", 11, 10), {}, "do not fit"),
        (("cosine", -1, 10), {}, "warmup_steps"),
        (("cosine", 2.5, 10), {}, "warmup_steps"),
        (("cosine", 1, 0), {}, "total_steps"),
        (("cosine", 1, 10), {"power": 2}, "no effect"),
        (("cosine", 1, 10), {"min_lr_ratio": 2}, "min_lr_ratio"),
        (("cosine_with_restarts", 1, 10), {"cycles": 1.5}, "whole"),
        (("warmup_stable_decay", 5, 10), {"decay_steps": 6}, "do not fit"),
        (("warmup_stable_decay", 5, 10), {"decay": "exp"}, "1-sqrt"),
    ],
)
def test_bad_arguments(arguments, options, message):
    with pytest.raises(InputError, match=message):
        curve(*arguments, 1, **options)
