"""What chat programs, agents and editors ask of a server. Each workload gets a server that has just started."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from llamaroll.bench.reuse.client import CHAT, Client, Message, system, user


@dataclass(frozen=True)
class Workload:
    run: Callable[[Client], None]
    architecture: str = "qwen35"
    timed: bool = False


def _without_last(text: str, words: int) -> str:
    return text.rsplit(" ", words)[0]


def _history(client: Client, turns: int, *, thinking: int = 0, **options: object) -> list[Message]:
    messages = [system(client.text(400))]
    for _ in range(turns):
        messages.append(user(client.text(250)))
        messages.append(client.chat(messages, 120, thinking=thinking, **options))
    return messages


def _regenerate(client: Client) -> None:
    messages = _history(client, 2)
    for _ in range(2):
        messages.append(user(client.text(600)))
        messages.append([client.chat(messages, 100) for _ in range(3)][-1])


def _stripped_thinking(client: Client) -> None:
    _history(client, 6, thinking=150)


def _edit_turn_start(client: Client) -> None:
    """The user replaces the last message twice, and then one further up."""
    messages = _history(client, 5)
    for turn in (-2, -2, -6):
        client.chat([*messages[:turn], user(client.text(300))], 80)


def _edit_inside_turn(client: Client) -> None:
    """The user changes a few words of a long message, in another place each time."""
    messages, parts = _history(client, 1), [client.text(400) for _ in range(4)]
    client.chat([*messages, user(" ".join(parts))], 80)
    for part in (2, 3, 1):
        parts[part] = f"{client.text(4)} {parts[part]}"
        client.chat([*messages, user(" ".join(parts))], 80)


def _shared_system_prompt(client: Client) -> None:
    rules = system(client.text(2500))
    for _ in range(6):
        client.chat([rules, user(client.text(300))], 60)


def _document_questions(client: Client, tokens: int) -> None:
    """Each message holds the same document, and then another question of about `tokens` tokens."""
    document = client.text(4000)
    for _ in range(5):
        client.chat([user(f"{document}\n\n{client.text(tokens)}?")], 60)


def _clock(client: Client) -> None:
    """The system prompt tells the time, so each turn changes it in the same place."""
    before, after = client.text(3000), client.text(600)
    messages: list[Message] = []
    for minute in range(7, 42, 7):
        messages.append(user(client.text(100)))
        messages.append(client.chat([system(f"{before}\nIt is 09:{minute:02}.\n{after}"), *messages], 60))


def _cut_reply(client: Client) -> None:
    """The user deletes the end of a reply, first a few words and then a paragraph, and has it continued."""
    messages = [user(client.text(500))]
    reply = client.chat(messages, 600)["content"]
    for cut in (3, 2, 90):
        reply = client.resume(messages, _without_last(reply, cut), 200)


def _stop_string(client: Client) -> None:
    """A loop on /completion ends each reply at a stop string, which the next prompt leaves out."""
    prompt = client.text(1000)
    for _ in range(5):
        reply = " " + client.text(200)
        client.ask("/completion", f"{reply}\nUser: {client.text(5)}", prompt=prompt, stop=["\nUser:"])
        prompt += f"{reply}\nResult: {client.text(250)}\nNext:"


def _cancelled_stream(client: Client) -> None:
    messages = [system(client.text(400))]
    for _ in range(2):
        messages.append(user(client.text(300)))
        reply = client.resume(messages, client.cancel(messages, 400, ahead=4), 60)
        messages.append({"role": "assistant", "content": reply})


def _infill(client: Client) -> None:
    """An editor asks for a completion after every few words, and sends two other files along."""
    others = [{"filename": name, "text": client.text(500)} for name in ("a.txt", "b.txt")]
    before, after = client.text(1000), "\n" + client.text(250)
    for _ in range(8):
        client.ask("/infill", " " + client.text(12), input_extra=others, input_prefix=before, input_suffix=after)
        before += " " + client.text(3)


def _parallel_agents(client: Client) -> None:
    """Agents with one system prompt start while the earlier ones are still answering."""
    rules = system(client.text(2000))
    client.chat([rules, user(client.text(200))], 60)
    with ExitStack() as agents:
        for _ in range(3):
            agents.enter_context(client.busy([rules, user(client.text(200))]))


def _agents_together(client: Client) -> None:
    """Eight agents start at once on a long system prompt that the server has not seen."""
    rules = system(client.text(6000))
    client.chat_together([[rules] for _ in range(8)], turns=2)


def _moving_note(client: Client) -> None:
    """The client keeps a note two messages above the end, so each prompt parts one turn later than the last."""
    messages, note = [system(client.text(400))], user(client.text(60))
    for _ in range(10):
        messages.append(user(client.text(250)))
        above = max(1, len(messages) - 2)
        messages.append(client.chat([*messages[:above], note, *messages[above:]], 120))


def _alternating(client: Client) -> None:
    """More conversations than slots take turns, so each comes back through the prompt cache."""
    conversations = [[system(client.text(700))] for _ in range(6)]
    for _ in range(3):
        for messages in conversations:
            messages.append(user(client.text(200)))
            messages.append(client.chat(messages, 50))


def _saved_slot(client: Client) -> None:
    """A conversation is saved, and restored in a new server. The user regenerates, goes on, and edits."""
    messages = _history(client, 4, id_slot=0)
    client.server.post("/slots/0?action=save", filename="slot")
    client.restart()
    client.server.post("/slots/0?action=restore", filename="slot")
    messages[-1] = client.chat(messages[:-1], 80, id_slot=0)
    client.chat([*messages, user(client.text(200))], 80, id_slot=0)
    client.chat([*messages[:-2], user(client.text(200))], 80, id_slot=0)


def _tool_loop(client: Client) -> None:
    """An agent calls tools for two tasks. The template drops the first task's thinking when the second begins."""
    schema = {"type": "object", "properties": {"query": {"type": "string"}}}
    names = ("search", "read", "run")
    tools = [
        {"type": "function", "function": {"name": name, "description": client.text(150), "parameters": schema}}
        for name in names
    ]
    # The server takes a grammar only with this tool_choice. The prompt lists the tools all the same.
    options: dict[str, object] = {"tools": tools, "tool_choice": "none"}
    messages = [system(client.text(1200))]
    for _ in range(2):
        messages.append(user(client.text(150)))
        for name in names:
            thought, query = client.text(60), client.text(10)
            call = (
                f"<tool_call>\n<function={name}>\n<parameter=query>\n{query}\n</parameter>\n</function>\n</tool_call>"
            )
            client.ask(CHAT, f"{thought}\n</think>\n\n{call}", messages=messages, **options)
            calls = [{"type": "function", "function": {"name": name, "arguments": {"query": query}}}]
            messages.append({"role": "assistant", "content": "", "reasoning_content": thought, "tool_calls": calls})
            messages.append({"role": "tool", "content": client.text(700)})
        messages.append(client.chat(messages, 100, thinking=60, **options))


def _lfm2_chats(client: Client) -> None:
    """Three conversations share a system prompt. In each, the user replaces the second message."""
    rules = system(client.text(1500))
    for _ in range(3):
        messages = [rules, user(client.text(600))]
        messages.append(client.chat(messages, 80))
        for _ in range(2):
            client.chat([*messages, user(client.text(200))], 80)


WORKLOADS = {
    "regenerate": Workload(_regenerate),
    "stripped-thinking": Workload(_stripped_thinking),
    "edit-turn-start": Workload(_edit_turn_start),
    "edit-inside-turn": Workload(_edit_inside_turn),
    "shared-system-prompt": Workload(_shared_system_prompt),
    "short-questions": Workload(partial(_document_questions, tokens=25)),
    "long-questions": Workload(partial(_document_questions, tokens=700)),
    "clock": Workload(_clock),
    "cut-reply": Workload(_cut_reply),
    "stop-string": Workload(_stop_string),
    "cancelled-stream": Workload(_cancelled_stream),
    "infill": Workload(_infill),
    "parallel-agents": Workload(_parallel_agents),
    "agents-together": Workload(_agents_together, timed=True),
    "moving-note": Workload(_moving_note),
    "alternating": Workload(_alternating),
    "saved-slot": Workload(_saved_slot),
    "tool-loop": Workload(_tool_loop),
    "lfm2-chats": Workload(_lfm2_chats, "lfm2"),
}
