"""The tools of a chat request: which ones the model sees, and whether it must call one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tokenloom.serve.guard import Refusal
from tokenloom.serve.text.requests import ChatBody, NamedTool
from tokenloom.text.chat import ChatFormat
from tokenloom.text.tool_calls import CallFormat


@dataclass(frozen=True)
class OfferedTools:
    definitions: list[dict[str, Any]]
    names: list[str]
    format: CallFormat
    beginning: str
    """The start of a call that the model must make, which is put at the end of its prompt."""
    parallel: bool


def offered_tools(body: ChatBody, chat_format: ChatFormat, warn: Callable[[str], None]) -> OfferedTools | None:
    """None if the model is to answer in text. It is then not shown the tools."""
    choice = body.tool_choice or "auto"
    if choice == "none" or (choice == "auto" and not body.tools):
        return None
    if not body.tools:
        raise Refusal(400, "tool_choice asks for a call, and there are no tools.", "tool_choice")
    functions = [tool.get("function") or {} for tool in body.tools]
    if not all(isinstance(function, dict) and isinstance(function.get("name"), str) for function in functions):
        raise Refusal(400, 'Each tool must be {"type": "function", "function": {"name": ...}}.', "tools")
    if (format := chat_format.call_format) is None:
        message = (
            "This model's chat template does not write tool calls as JSON, so none could be read from its reply. "
            "Leave the tools out, or fine-tune it on calls with --tokenizer.chat-template default."
        )
        raise Refusal(400, message, "tools", "unsupported_parameter")
    if any(function.get("strict") for function in functions):
        warn("A tool is marked as strict, but its arguments are not held to its schema.")
    names = [function["name"] for function in functions]
    wanted = choice.function.name if isinstance(choice, NamedTool) else None
    if wanted and wanted not in names:
        raise Refusal(400, f"tool_choice names {wanted}, which is not among the tools.", "tool_choice")
    beginning = "" if choice == "auto" else format.beginning(wanted)
    return OfferedTools(
        body.tools, [wanted] if wanted else names, format, beginning, body.parallel_tool_calls is not False
    )
