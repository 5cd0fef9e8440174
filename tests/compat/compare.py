"""Compare the files of two jobs, and name the first difference.

Weights and tokens must have the same bytes. A record may have gained keys, but must keep the release's values.
"""

import json
import re
import tomllib

import safetensors

CLOCK_KEYS = ("tokens_per_second",)
ABSENT = "<absent>"
MAY_DIFFER = re.compile(
    r"(.*\.)?checksum|files\..*\.json"  # These cover records, which are compared themselves.
    r"|(.*\.)?data\.packing"  # New runs on chats store that they are not packed.
    r"|(.*\.)?optimizer\.kind"  # LoRA now stores the adamw that it always ran. The optimizer's state is compared.
    r"|chat_template"  # The default template now writes reasoning too. The replies are compared.
)
GAINED = re.compile(
    r"\d+\.episodes\.json"  # A robot store's table of episodes, which training does not read.
    r"|.*\.(crc32|spans)"  # A store's index, which follows from the files that are compared.
)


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
    if name.name in ("config.toml", "manifest.json", "results.json"):
        content = content.replace(bytes(folder / "run"), b"RUN")
    return content


def parse(name, content):
    """Return the file's keys and values, or None for a format that has none."""
    match name.suffix:
        case ".json":
            return json.loads(content)
        case ".jsonl":
            return [json.loads(line) for line in content.splitlines()]
        case ".toml":
            return tomllib.loads(content.decode())
        case ".safetensors":
            return dict(sorted(safetensors.deserialize(content)))
    return None


def differing_keys(released, present, path=()):
    """Yield a description of each value that differs between two nested structures."""
    if isinstance(released, list) and isinstance(present, list):
        released, present = (dict(enumerate(each), length=len(each)) for each in (released, present))
    if isinstance(released, dict) and isinstance(present, dict):
        for key in released:
            yield from differing_keys(released[key], present.get(key, ABSENT), (*path, str(key)))
    elif repr(released) != repr(present) and not MAY_DIFFER.fullmatch(".".join(path)):
        if isinstance(released, bytes | bytearray):
            yield f"{'.'.join(path)} has other values."
        else:
            yield f"{'.'.join(path)} is {released!r:.80} in the release, and {present!r:.80} here."


def explain(name, released, present, ignored):
    """Describe how two files with other bytes differ, or return None if a record has only gained keys."""
    try:
        values = parse(name, released), parse(name, present)
    except (ValueError, safetensors.SafetensorError) as error:
        return f"it cannot be parsed: {error}"
    differences = (each for each in differing_keys(*values) if each.split(" is ")[0].rpartition(".")[2] not in ignored)
    if difference := next(differences, None):
        return difference
    if name.suffix in (".json", ".jsonl", ".toml") and name.name != "tokenizer.json":
        return None
    shared = min(len(released), len(present))
    offset = next((index for index in range(shared) if released[index] != present[index]), shared)
    return f"from byte {offset}, the release has {released[offset:][:40]!r} and this has {present[offset:][:40]!r}."


def first_difference(released, present, ignored=()):
    """Describe the first difference between two jobs' folders, or return None. `ignored` names files and keys."""
    if not (released / "complete").exists():
        return "The release's own run failed, so there is nothing to compare with."
    expected, found = compared_files(released), compared_files(present)
    for name in expected:
        if name not in found:
            return f"{name} is missing."
        contents = comparable_bytes(released, name), comparable_bytes(present, name)
        if (
            contents[0] != contents[1]
            and name.name not in ignored
            and (difference := explain(name, *contents, ignored))
        ):
            return f"{name}: {difference}"
    return next(
        (
            f"{name} is not among the release's files."
            for name in found
            if name not in expected and not GAINED.fullmatch(name.name)
        ),
        None,
    )
