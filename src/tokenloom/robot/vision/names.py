"""Matching the names of cameras, which each tool wraps in words of its own."""

import re
from collections.abc import Iterable

_GENERIC_WORD = re.compile(r"obs|observations?|images?|imgs?|pixels?|rgb|videos?")


def short_name(key: str) -> str:
    """What tells a camera from others: "wrist" for observation.images.wrist and for observation/wrist_image.

    It is empty for a key such as "image" or "pixels", which names no camera in particular.
    """
    words = re.findall(r"[^\W_]+", key.casefold())
    return "_".join(word for word in words if not _GENERIC_WORD.fullmatch(word))


def matching_keys(name: str, keys: Iterable[str]) -> list[str]:
    """The key that is this name, or else those with the same short name."""
    keys = list(keys)
    return [name] if name in keys else [key for key in keys if short_name(key) == short_name(name)]
