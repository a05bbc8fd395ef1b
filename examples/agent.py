"""An agent that can do arithmetic on dates.

python examples/agent.py model.gguf "How many days are there from 2024-02-01 to 2024-03-01?"
"""

import sys
from datetime import date

import llamaroll

DATE = {"type": "string", "description": "A date such as 2024-12-31."}
DAYS_BETWEEN = {
    "name": "days_between",
    "description": "Count the days from one date to another.",
    "parameters": {"type": "object", "properties": {"start": DATE, "end": DATE}, "required": ["start", "end"]},
}


def days_between(call: llamaroll.ToolCall) -> str:
    try:
        return str((date.fromisoformat(call.arguments["end"]) - date.fromisoformat(call.arguments["start"])).days)
    except (KeyError, ValueError) as error:
        return f"Error: {error}"


with llamaroll.load(sys.argv[1]) as model:
    chat = llamaroll.Conversation(
        model.context(), [sys.argv[2]], tools=[{"type": "function", "function": DAYS_BETWEEN}]
    )
    for _ in range(5):
        reply = chat.reply()
        for piece in reply:
            print(piece, end="", flush=True)
        for call in reply.tool_calls:
            print(f"[{call.name}({call.arguments}) = {(result := days_between(call))}]")
            chat.add({"role": "tool", "tool_call_id": call.id, "content": result})
        if not reply.tool_calls:
            break
    print()
