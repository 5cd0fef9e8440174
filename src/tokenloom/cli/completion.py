"""tokenloom --completion SHELL: print tyro's completion script for every command."""

import contextlib
import io
import re
from collections.abc import Mapping
from dataclasses import make_dataclass
from typing import Annotated, Any, Union

import tyro

from tokenloom.cli.parsing import parse
from tokenloom.core.errors import require

# tyro's function alone offers no file name for a positional argument (CONFIG.toml, MODEL), puts a space after a
# folder's name, and offers no flag after a bare --train.compile. So this wrapper shows it only the words before the
# first flag, takes commands and flags from it, and leaves every other word to the shell's own file completion.
_WRAPPER = """_tokenloom() {
    local word=${COMP_WORDS[COMP_CWORD]} before="${COMP_WORDS[*]:0:$COMP_CWORD}"
    local -a COMP_WORDS=(${before%% -*} "$word")
    local COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
    TYRO_FUNCTION
    [[ $word == -* ]] && COMPREPLY=(${COMPREPLY[@]}) || COMPREPLY=(${COMPREPLY[@]##-*})
}
complete -o default -F _tokenloom tokenloom"""


def print_script(shell: str, commands: Mapping[str, Any]) -> None:
    """Print the script that completes `commands`, which maps each command's name to the type of its arguments."""
    require(shell in ("bash", "zsh"), "Name the shell: tokenloom --completion bash, or zsh.")
    subcommands = tuple(Annotated[flags, tyro.conf.subcommand(name)] for name, flags in commands.items())
    command = Annotated[Union[subcommands], tyro.conf.arg(name="")]  # type: ignore[valid-type]  # noqa: UP007
    program = make_dataclass("Program", [("command", command), ("completion", str), ("version", bool, False)])
    with contextlib.redirect_stdout(io.StringIO()) as script, contextlib.suppress(SystemExit):
        parse(program, "tokenloom", ["--tyro-write-completion", "bash", "-"])
    if shell == "zsh":  # tyro's script for zsh cannot be passed to eval, and zsh can run the one for bash.
        print("autoload -U +X bashcompinit && bashcompinit")
    function = re.findall(r"complete -F (\w+)", script.getvalue())[0]
    # The script would offer each word after a line break in a flag's help as a flag of its own.
    text = re.sub(r"(?m)^COMPLETION_SPEC = .*", lambda spec: spec[0].replace("\\n", " "), script.getvalue())
    print(text + _WRAPPER.replace("TYRO_FUNCTION", function))
