"""The name of a data set on the Hugging Face Hub: OWNER/NAME[:SUBSET[:SPLIT]][@REVISION].

A run stores the name as it was given, with @COMMIT after it.
"""

import re
from dataclasses import dataclass
from pathlib import Path

_NAME = re.compile(
    r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(:(?P<subset>[^:@*?]*)(:(?P<split>[^:@*?]*))?)?"
    r"(@(?P<revision>[^@*?]+?))??(@(?P<commit>[0-9a-f]{40}))?",
    re.ASCII,
)
_FILE_SUFFIX = re.compile(r"\.[A-Za-z]+\d?")


@dataclass(frozen=True)
class HubName:
    repository: str
    subset: str | None
    split: str | None
    revision: str | None
    commit: str | None

    def spelled(self, subset: str | None, split: str | None = None) -> str:
        """The name of another subset or split of the same revision."""
        revision = self.revision or self.commit
        return f"{self.repository}:{subset or ''}:{split or ''}".rstrip(":") + (f"@{revision}" if revision else "")


def hub_name(path: str) -> HubName | None:
    """What `path` names on the Hub. It is None for a path that exists, or that looks like a mistyped one."""
    match = _NAME.fullmatch(path)
    if not match or (local := Path(path)).exists():
        return None
    if path == match["repository"] and (local.parent.exists() or _FILE_SUFFIX.fullmatch(local.suffix)):
        return None
    return HubName(**{part: value or None for part, value in match.groupdict().items()})  # type: ignore[arg-type]
