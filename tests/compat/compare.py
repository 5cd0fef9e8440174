"""Compare the files of two jobs byte for byte, and name the first difference."""

import json
import re
import tomllib

import safetensors

CLOCK_KEYS = ("tokens_per_second",)
ABSENT = "<absent>"


def last_checkpoint(run):
    return max(run.glob("checkpoints/step-*"), default=run / "checkpoints/none")


def compared_files(folder):
    """List the files in the order in which a difference spreads, so that the first one is nearest its cause."""
    run, checkpoint = folder / "run", last_checkpoint(folder / "run")
    places = [run / "run.json", run / "config.toml", run / "data", run / "metrics.jsonl", checkpoint]
    places += [folder / "results.json", folder / "exports"]
    files = []
    for place in places:
        found = [path for path in [place, *place.rglob("*")] if path.is_file()]
        # A record holds the checksums of other files, so those come first.
        files += sorted(found, key=lambda path: (path.name == "manifest.json", path.suffix == ".json", path))
    return [path.relative_to(folder) for path in files]


def comparable_bytes(folder, name):
    """Read a file, leaving out what depends on the clock or on where the run lies."""
    content = (folder / name).read_bytes()
    if name.name == "metrics.jsonl":
        lines = [json.loads(line) for line in content.splitlines()]
        kept = [{key: value for key, value in line.items() if key not in CLOCK_KEYS} for line in lines]
        return "\n".join(map(json.dumps, kept)).encode()
    if name.name == "manifest.json":
        # The manifest's own checksum covers the run's path. `inspect` has already verified it.
        content = re.sub(rb'"checksum": "\w+"', b'"checksum": ""', content)
    if name.name in ("config.toml", "manifest.json", "results.json"):
        content = content.replace(bytes(folder / "run"), b"RUN")
    return content


def parse(name, content):
    """Return the file's keys and values, or None for a format that has none."""
    match name.suffix:
        case ".json":
            return json.loads(content)
        case ".jsonl":
            return {f"line {number}": json.loads(line) for number, line in enumerate(content.splitlines(), start=1)}
        case ".toml":
            return tomllib.loads(content.decode())
        case ".safetensors":
            return dict(sorted(safetensors.deserialize(content)))
    return None


def differing_keys(released, present, path=()):
    """Yield a description of each value that differs between two nested structures."""
    if isinstance(released, list) and isinstance(present, list):
        released, present = dict(enumerate(released)), dict(enumerate(present))
    if isinstance(released, dict) and isinstance(present, dict):
        for key in released | present:
            yield from differing_keys(released.get(key, ABSENT), present.get(key, ABSENT), (*path, str(key)))
    elif repr(released) != repr(present):
        if isinstance(released, bytes | bytearray):
            yield f"{'.'.join(path)} has other values."
        else:
            yield f"{'.'.join(path)} is {released!r:.80} in the release, and {present!r:.80} here."


def explain(name, released, present):
    try:
        values = parse(name, released), parse(name, present)
    except (ValueError, safetensors.SafetensorError) as error:
        return f"it cannot be parsed: {error}"
    if difference := next(differing_keys(*values), None):
        return difference
    shared = min(len(released), len(present))
    offset = next((index for index in range(shared) if released[index] != present[index]), shared)
    return f"from byte {offset}, the release has {released[offset:][:40]!r} and this has {present[offset:][:40]!r}."


def first_difference(released, present, ignored=()):
    """Describe the first difference between two jobs' folders, or return None if there is none."""
    if not (released / "complete").exists():
        return "The release's own run failed, so there is nothing to compare with."
    expected, found = compared_files(released), compared_files(present)
    for name in expected:
        if name not in found:
            return f"{name} is missing."
        contents = comparable_bytes(released, name), comparable_bytes(present, name)
        if contents[0] != contents[1] and name.name not in ignored:
            return f"{name}: {explain(name, *contents)}"
    return next((f"{name} is not among the release's files." for name in found if name not in expected), None)
