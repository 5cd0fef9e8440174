"""The metrics that callbacks add to a step, as values that metrics.jsonl can hold."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from tokenloom.core.errors import require

log = logging.getLogger(__name__)


class CallbackMetrics:
    def __init__(self) -> None:
        self._warned: set[object] = set()

    def __call__(self, metrics: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
        """The entries of `metrics` that are not among the trainer's `own`. A number that is not finite becomes None."""
        added: dict[str, Any] = {}
        for name in [name for name in metrics if name not in own]:
            try:
                added |= _as_json(name, metrics[name])
            except (TypeError, ValueError, AttributeError) as error:
                if name not in self._warned:
                    self._warned.add(name)
                    log.warning("The metric %r is not logged: %s.", name, error)
        return added


def _as_json(name: str, value: Any) -> dict[str, Any]:
    require(name not in ("samples", "skipped"), "the trainer uses that name")
    text = json.dumps({name: value}, default=lambda each: each.tolist())  # Tensors and arrays have that method.
    entry = json.loads(text, parse_constant=lambda _: None)
    is_number = isinstance(entry.get(name), int | float | None)
    require(is_number or not name.startswith(("val_", "rollout_")), "a validation metric must be a number")
    return entry
