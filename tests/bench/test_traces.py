"""Reading and replaying the traces of agents."""

import json

import pytest
import support

from llamaroll._errors import LlamarollError
from llamaroll.bench.reuse import replaying, trace
from llamaroll.bench.reuse.counting import CONTROL, Way


def request(t=0, prompt=200, ids=(1, 2, 3), **more):
    return {"t": t, "type": "n", "in": prompt, "out": 5, "hash_ids": list(ids)} | more


def subagent(t, *requests):
    return {"t": t, "type": "subagent", "requests": list(requests)}


def text(*requests, **more):
    return json.dumps({"block_size": 64, "requests": list(requests)} | more, indent=1)


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (path := tmp_path / "trace.json").write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


AGENT = text(
    request(0, 2000, range(31)),
    request(10, 3000, range(46), type="s"),
    subagent(20, request(0, 700, range(100, 110))),
    request(30, 2600, [*range(20), *range(200, 220)], out=0),
)
"""The agent goes on, starts a sub-agent, and then rewrites all but its first 20 blocks."""


@pytest.mark.parametrize("origin", [0, 10])
def test_sub_agents_take_their_turns_by_time_from_either_origin(saved, origin):
    first = subagent(10, request(origin, 2), subagent(origin + 2, request(0, 3)), request(origin + 20, 6))
    found = trace.read(saved(text(request(0, 1), first, subagent(15, request(0, 4)), request(20, 5, type="s"))))
    assert [(each.seconds, each.prompt) for each in found.requests] == [
        (0, 1),
        (10, 2),
        (12, 3),
        (15, 4),
        (20, 5),
        (30, 6),
    ]


def test_a_request_without_a_prompt_and_an_idle_sub_agent_are_left_out(saved):
    assert len(trace.read(saved(text(request(0, 0, ()), subagent(1), request(2)))).requests) == 1


def test_equal_ids_give_equal_tokens_and_the_rest_is_new(saved):
    requests = request(0, 50, [1, 2]), request(1, 50, [1, 2]), request(2, 40, [1, 3]), request(3, 20, [1, 2, 4])
    found = trace.read(saved(text(*requests, block_size=16)))
    first, again, parted, cut = prompts = list(replaying.prompts(found, 0))
    assert list(map(len, prompts)) == [50, 50, 40, 20]
    assert (again[:32], parted[:16], cut) == (first[:32], first[:16], first[:20])
    assert again[32:] != first[32:]
    assert parted[16:32] != first[16:32]
    assert prompts == list(replaying.prompts(found, 0)) != list(replaying.prompts(found, 1))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_the_same(saved, encoding):
    plain = trace.read(saved(AGENT))
    assert trace.read(saved(AGENT.replace("\n", "\r\n").encode(encoding))) == plain


BAD = {
    "line 1, column 1 is not JSON": "",
    "is not JSON": AGENT[:200],
    "not UTF-8": b'{"id": "\xe9"}',
    "nested too deeply": "[" * 100_000,
    "not one JSON object": "[]",
    "requests is missing": "{}",
    "no request with a prompt": text(),
    "requests[0] is 3, not an object": text(3),
    "block_size is 0": text(request(), block_size=0),
    'requests[0].type is "x"': text(request(type="x")),
    "requests[0].t is NaN": text(request(float("nan"))),
    'requests[0].in is "200"': text(request(prompt="200")),
    "requests[0].in is 1.5": text(request(prompt=1.5)),
    "requests[0].out is true": text(request(out=True)),
    "requests[1].requests[0].out is -1": text(request(), subagent(1, request(out=-1))),
    "requests[0].hash_ids is null": text(request(hash_ids=None)),
    "requests[0].hash_ids holds [1]": text(request(ids=[[1]])),
    "from 0 to 1,048,576": text(request(prompt=10**12)),
    "limit is 1,048,576": text(request(prompt=1 << 20)),
    "limit is 10,000": text(*[request()] * 10_001),
    "limit is 20,000,000": text(*[request(prompt=10**6)] * 21),
}


@pytest.mark.parametrize("words", BAD)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(saved, words):
    with pytest.raises(LlamarollError, match=r"trace\.json") as refusal:
        trace.read(saved(BAD[words]))
    assert words in str(refusal.value)


def test_a_huge_file_is_refused_before_anything_is_built(saved, tmp_path):
    with (path := saved("")).open("wb") as file:
        file.truncate(1 << 32)
    assert "limit of 256 MiB" in support.error("bench", "--trace", path, env={"LLAMAROLL_CACHE": str(tmp_path / "new")})
    assert not (tmp_path / "new").exists()


@pytest.mark.slow
def test_the_counts_are_the_same_with_the_arithmetic_of_attention(saved, server_build, monkeypatch):
    ways = {CONTROL: Way(server_build, hybrid=False), "ours": Way(server_build, hybrid=True)}
    traces = [trace.read(saved(AGENT))]
    without = replaying.count(ways, traces)
    monkeypatch.setattr(replaying, "_without_attention", lambda way: way)
    assert replaying.count(ways, traces) == without


@pytest.mark.slow
def test_a_trace_is_counted_beside_a_workload(saved, stock_server_build, server_build):
    found = support.report("bench", "--trace", saved(AGENT), "--reuse", "--workload", "infill")
    [row] = found["traces"]
    assert (row["trace"], row["prompt_tokens"]) == ("trace.json", [2000, 3000, 700, 2600])
    assert row["decoded"][CONTROL] == [2000, 3000 - 31 * 64, 700, 2600 - 20 * 64]
    assert row["decoded"]["stock"][-1] == 2600
    assert found["trace_totals"]["stock"]["ratio"] == sum(row["decoded"]["stock"]) / sum(row["decoded"][CONTROL])
    assert [each["workload"] for each in found["workloads"]] == ["infill"]
