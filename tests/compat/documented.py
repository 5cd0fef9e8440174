"""Find the examples in the release's manual, and say how each command line is shortened."""

import re
import shlex

HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The stand-in data that each of the release's settings files trains on.
EXAMPLE_DATA = {
    "demo.toml": "books",
    "metaworld.toml": "my-lerobot-set",
    "pusht.toml": "pusht.zarr",
    "shakespeare.toml": "shakespeare.txt",
    "smollm2-lora.toml": "instructions.json",
}


def code_blocks(source, language):
    """Yield the page's name, the first line's number and the code of each fenced block."""
    for page in [source / "README.md", *sorted(source.glob("docs/*.md"))]:
        text = page.read_text(encoding="utf-8")
        for block in re.finditer(rf"```{language}\n(.*?)```", text, re.DOTALL):
            yield str(page.relative_to(source)), text.count("\n", 0, block.start(1)) + 1, block.group(1)


def python_pages(source):
    """Return the Python code of each page. A page's blocks build on each other, so they are joined."""
    pages = {}
    for page, _, code in code_blocks(source, "python"):
        pages[page] = pages.get(page, "") + code + "\n"
    return pages


def command_lines(source):
    """Return the arguments of each `tokenloom` command by its page and line, and a command for each TOML file."""
    commands = {}
    for page, first_line, code in code_blocks(source, "sh"):
        for number, line in enumerate(code.splitlines(), start=first_line):
            # The second form ends a torchrun command. It is run here without torchrun and Slurm.
            if command := re.match(r"\s*(?:-m )?tokenloom (.*)", line):
                arguments = command.group(1).replace("$SCRATCH", "scratch")
                commands[f"{page}:{number}"] = shlex.split(arguments, comments=True)
    for path in sorted(source.glob("examples/*.toml")):
        name = f"examples/{path.name}"
        if path.name.endswith("-space.toml"):
            commands[name] = ["codec", "fit", "my-lerobot-set", "--out", "codec/", "--space", name]
        else:
            commands[name] = ["train", name, "--data.path", EXAMPLE_DATA[path.name], "--out", "runs/example"]
    return commands


def starts_afresh(arguments):
    """Tell whether the command fills a new `--out`, rather than continuing the run that is there."""
    if arguments[0] == "train" and "--out" in arguments:
        return arguments[1].endswith(".toml") or "--data.path" in arguments
    return arguments[:2] == ["codec", "fit"]


def extra_flags(arguments):
    """Return the flags that make a documented command end within seconds."""
    match arguments[0]:
        case "train" if "--dry-run" in arguments:
            return []
        case "train":
            # The stand-in for runs/books is at step 400.
            return ["--workers", "1", "--stop-at", "1" if starts_afresh(arguments) else "401"]
        case "rollout":
            return ["--max-steps", "2"]
        case "chat":
            return ["--max-tokens", "8"]
    return []


def describe(arguments):
    notes = []
    if flags := extra_flags(arguments):
        notes.append(f"with {shlex.join(flags)}")
    if arguments[0] == "serve":
        notes.append("on a free port, until it answers /health")
    if HUB_MODEL in arguments or "examples/smollm2-lora.toml" in arguments:
        notes.append("on a tiny stand-in model")
    return f"tokenloom {shlex.join(arguments)}" + (f"  ({'; '.join(notes)})" if notes else "")
