"""tokenloom --completion SHELL: a script that completes verbs and flags, and otherwise file names."""

import contextlib
import importlib
import io
import re
from collections.abc import Iterable

from tokenloom.core.errors import require

_ACTIONS = {"codec": ("fit", "report")}
_BASH = """_tokenloom() {{
    local word=${{COMP_WORDS[COMP_CWORD]}} choices=
    case "${{COMP_WORDS[*]:1:$((COMP_CWORD - 1))}} $word" in
{cases}
    esac
    COMPREPLY=($(compgen -W "$choices" -- "$word"))
}}
complete -o default -F _tokenloom tokenloom"""


def flags(verbs: Iterable[str]) -> dict[str, list[str]]:
    """Of each command, as its own help gives them."""
    found = {}
    commands = [f"{verb} {action}".split() for verb in verbs for action in _ACTIONS.get(verb, [""])]
    for verb, *action in commands:
        with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
            importlib.import_module(f"tokenloom.cli.commands.{verb}").run([*action, "--help"])
        found[" ".join([verb, *action])] = sorted(set(re.findall(r"(?m)(?:^\W |, )(--[\w.-]+)", text.getvalue())))
    return found


def script(shell: str, verbs: Iterable[str]) -> str:
    require(shell in ("bash", "zsh"), "Name the shell: tokenloom --completion bash, or zsh.")
    choices = {f'"{command}"*" -"*': names for command, names in flags(verbs).items()}
    choices |= {f'"{verb} "*" "*': [] for verb in _ACTIONS} | {
        f'"{verb} "*': [*each] for verb, each in _ACTIONS.items()
    }
    choices['" "*'] = [*verbs, "--help", "--version", "--completion"]
    cases = "\n".join(f'        {pattern}) choices="{" ".join(words)}" ;;' for pattern, words in choices.items())
    return "autoload -U +X bashcompinit && bashcompinit\n" * (shell == "zsh") + _BASH.format(cases=cases)
