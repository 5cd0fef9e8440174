"""Matching the names of cameras, which each tool wraps in words of its own."""

import re
from collections.abc import Iterable

_GENERIC_WORD = re.compile(r"obs|observations?|images?|imgs?|pixels?|rgb|videos?|cam|cameras?")
# For the short name of a recorded camera, the key under which one of openpi's example clients sends that camera.
_CLIENT_KEYS = {
    "agentview": "observation/image",  # LIBERO
    "eye_in_hand": "observation/wrist_image",
    "robot0_eye_in_hand": "observation/wrist_image",
    "top": "images.cam_high",  # The simulated ALOHA
}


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


def client_alias(name: str) -> str | None:
    """The key that a well-known client has for this camera. Other tools may mean another camera by the same name."""
    return _CLIENT_KEYS.get(short_name(name))
