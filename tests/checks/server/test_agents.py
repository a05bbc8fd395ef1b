"""What the patched llama-server tells an agent about its prompt."""

import pytest

from llamaroll.checks.server.agents import CHAT
from llamaroll.harness import chat_models, llama_server


@pytest.mark.parametrize(("index", "role"), [(0, "system"), (1, "user"), (2, "assistant"), (3, "user")])
def test_a_miss_names_the_message_that_changed_and_none_of_its_text(server_build, index, role):
    roles = ["system", "user", "assistant", "user"]
    model = chat_models.family(server_build, "qwen35").hybrid
    with llama_server.serving(server_build, "-m", model, "-t", 1, defaults=True) as server:
        for time in ("noon", "midnight"):
            contents = [f"It is {time if i == index else 'late'} in Zanzibar." for i in range(len(roles))]
            messages = [{"role": each, "content": content} for each, content in zip(roles, contents, strict=True)]
            timings = server.post(CHAT, messages=messages, max_tokens=1)["timings"]
        assert timings["cache_match_message"] == index
        assert all(value >= 0 for value in timings.values())
        assert f"in message {index} ({role})" in server.log
        assert "Zanzibar" not in server.log
