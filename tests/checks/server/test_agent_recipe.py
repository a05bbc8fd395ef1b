"""The code in docs/server.md that connects an agent runs as it stands, with the real clients."""

import re

import pytest
import support

from llamaroll.harness import chat_models, llama_server

pytestmark = pytest.mark.slow

ADDRESS, ANSWER = "http://127.0.0.1:8080", "Paris"


@pytest.fixture(scope="module")
def server(server_build):
    """A random model with Qwen3.5's template, whose grammar dictates every reply."""
    model = chat_models.family(server_build, "qwen35").hybrid
    flags = ("-m", model, "-t", 1, "--reasoning", "off", "--grammar", f'root ::= "{ANSWER}"')
    with llama_server.serving(server_build, *flags) as server:
        yield server


@pytest.mark.parametrize(
    ("client", "printed", "requests"), [("openai", 2, 2), ("anthropic", 1, 1), ("pydantic_ai", 1, 2)]
)
def test_the_recipe_runs(server, client, printed, requests):
    """In its second request, pydantic-ai sends the first reply back to /v1/responses."""
    recipe = (support.ROOT / "docs/server.md").read_text().partition("## Connecting an agent")[2].partition("\n## ")[0]
    [code] = re.findall(rf"(?s)```python\n(from {client} .*?)```", recipe)
    assert code.count(ADDRESS) == 1
    before = len(server.log)
    code = code.replace(ADDRESS, str(server.http.base_url).rstrip("/"))
    assert support.python("-c", code, env={"no_proxy": "127.0.0.1"}).stdout.split() == [ANSWER] * printed
    assert server.log[before:].count("parts from the nearest cached prompt") == requests
