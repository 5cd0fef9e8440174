"""Building a transformers model from the config.json that a run stores. No code is ever fetched or run from a model."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from tokenloom.core.errors import InputError, TokenloomError, import_extra, require
from tokenloom.models.config import MAX_LAYERS, ModelConfig

# These can name code on the Hub, or choose kernels whose sums come in no fixed order.
_IGNORED_KEYS = re.compile(r"_(?!_float__).*|auto_map|custom_pipelines|(attn|experts)_implementation(_internal)?")
_DROPOUT_KEYS = re.compile(r"(.*_)?(dropout|pdrop)(_prob|_rate)?")
_NOISE_KEYS = re.compile(r"(.*_)?(layerdrop|jitter_noise|drop_path)(_rate)?")  # DPO's reference has none of it.


def library(purpose: str = "This model") -> Any:
    return import_extra("transformers", "transformers", purpose)


def own_keys(config: Any) -> Any:
    """A config.json without the keys that are never passed on, at any depth. A layer count is checked on the way."""
    if not isinstance(config, dict):
        return config
    for key, value in config.items():
        is_deep = re.fullmatch(r"(\w*_)?(layers?|blocks)", key) and isinstance(value, int) and value > MAX_LAYERS
        require(not is_deep, f"{key} may be at most {MAX_LAYERS:,}")
    return {key: own_keys(value) for key, value in config.items() if not _IGNORED_KEYS.fullmatch(key)}


def exported_values(settings: ModelConfig) -> dict[str, Any]:
    """The config.json of the base, with the tokens that a run has added."""
    try:
        values = own_keys(json.loads(settings.architecture or ""))
        values.get("text_config", values)["vocab_size"] = settings.vocab_size
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"model.architecture must hold the config.json of a transformers model: {error}.") from None
    return values


def parse_config(values: dict[str, Any]) -> tuple[type[Any], Any]:
    """The class that `AutoModelForCausalLM` would pick, and its configuration."""
    name = values.get("model_type")
    transformers = library(f"The architecture {name!r:.60}")
    require(
        isinstance(name, str) and name in transformers.CONFIG_MAPPING,
        f"transformers {transformers.__version__} has no architecture {name!r:.60}, and remote code is never run. "
        "A newer transformers may have it",
    )
    with blaming(name):
        config = transformers.CONFIG_MAPPING[name].from_dict(json.loads(json.dumps(values), object_hook=_special_float))
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    require(is_causal and not config.is_encoder_decoder, f"the architecture {name!r} is not a causal language model")
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    # Of some multimodal models, the causal class is the language model alone.
    is_part = model_class.config_class is config.sub_configs.get("text_config")
    return model_class, config.get_text_config() if is_part else config


def _special_float(value: dict[str, Any]) -> Any:
    """JSON has no infinity, so transformers writes {"__float__": "Infinity"}."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def configured(settings: ModelConfig) -> tuple[type[Any], Any]:
    """As `parse_config`, with the run's dropout, and without the routers' auxiliary loss, which needs labels."""
    model_class, config = parse_config(exported_values(settings))
    text = config.get_text_config()
    for key, value in list(vars(text).items()):
        if _DROPOUT_KEYS.fullmatch(key) and isinstance(value, float):
            setattr(text, key, settings.dropout or 0.0)
        elif _NOISE_KEYS.fullmatch(key) and isinstance(value, float) and config.model_type != "phimoe":
            setattr(text, key, 0.0)  # Phi-MoE's router also uses its value as a threshold in inference.
    if getattr(text, "output_router_logits", False):
        text.output_router_logits = False
    return model_class, config


def build(config: Any) -> Any:
    import torch

    # The eager experts are a loop of plain linear layers, which autocast and deterministic mode both cover.
    with blaming(config.model_type):
        return library().AutoModelForCausalLM.from_config(
            config, dtype=torch.get_default_dtype(), experts_implementation="eager", trust_remote_code=False
        )


@lru_cache(maxsize=4)
def count_parameters(settings: ModelConfig) -> int:
    import torch

    with torch.device("meta"):
        return sum(parameter.numel() for parameter in build(configured(settings)[1]).parameters())


@contextlib.contextmanager
def blaming(model_type: object, action: str = "built") -> Iterator[None]:
    """transformers checks little of a configuration, so a wrong one may raise anything."""
    try:
        with quietly():
            yield
    except Exception as error:
        if isinstance(error, TokenloomError | MemoryError) or "out of memory" in str(error):
            raise
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise InputError(
            f"The architecture {model_type!r} cannot be {action}: {type(error).__name__}: {cause}."
        ) from None


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Turn off the notices and the progress bars of transformers for a while."""
    logging = library().logging
    verbosity = logging.get_verbosity()
    shows_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if shows_bars:
            logging.enable_progress_bar()
