"""Matching a robot's joints to the policy's columns by name."""

from collections.abc import Sequence

from tokenloom import InputError


def check_renaming(kind: str, names: Sequence[str] | None, trained: Sequence[str]) -> None:
    """The config may give the policy's columns other names, but it cannot put them in another order."""
    if names is None:
        return
    moved = any(name in trained and name != own for name, own in zip(names, trained, strict=False))
    if moved or len(names) != len(trained) or len(set(names)) != len(names):
        raise InputError(
            f"--policy.{kind}_feature_names is {list(names)}. It must have a name of its own for each of the policy's "
            f"{kind} columns, in their order: {list(trained)}."
        )


def check_actions(names: Sequence[str] | None, robot: Sequence[str]) -> None:
    """LeRobot sends an action's columns to the joints in `robot`, which it has sorted if the names are the same."""
    if names is None or list(names) != list(robot):
        raise _mismatch("action", names, robot)


def state_columns(names: Sequence[str] | None, robot: Sequence[str]) -> list[int]:
    """Where each of the policy's state columns is in the robot's state, which may have further ones."""
    if names is None or not set(names) <= set(robot):
        raise _mismatch("state", names, robot)
    return [robot.index(name) for name in names]


def _mismatch(kind: str, names: Sequence[str] | None, robot: Sequence[str]) -> InputError:
    own = "have no names" if names is None else f"are {list(names)}"
    return InputError(
        f"The policy's {kind} columns {own}, and the robot's are {list(robot)}. If they are the same joints in the "
        f"same units, give the robot's name for each column, in the policy's order, as --policy.{kind}_feature_names."
    )
