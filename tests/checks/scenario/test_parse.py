import contextlib
import typing
from pathlib import Path

import pytest
import support
from hypothesis import given, settings
from hypothesis import strategies as st

from llamaroll._errors import LlamarollError
from llamaroll.checks.fuzz.walk import WIDE, damage_walk, walk
from llamaroll.checks.scenario import parse, steps
from llamaroll.checks.scenario.format import Scenario

TEXT = "window 3\nunified on\ndecode 0:9 1:5\nrewind 0 2\n"
STEPS = (steps.Decode((steps.Chunk(0, 9), steps.Chunk(1, 5))), steps.Rewind(0, 2))


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.upper().replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        TEXT.replace("\n", "\r").encode("utf-16"),
        ("# café\n" + TEXT.replace("\n", "  # why; because\n")).encode("cp1252"),
        TEXT.replace(" ", "\u00a0").encode(),
        b"Window: 3\nunified = yes\n\tdecode 0 : 9,  1:5 ; rewind 0 2;",
    ],
)
def test_files_as_people_type_them(tmp_path, data):
    (tmp_path / "s.txt").write_bytes(data)
    scenario = parse.load(tmp_path / "s.txt")
    assert (scenario.steps, scenario.settings) == (STEPS, {"window": 3, "unified": True})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("decode 0:9\n\nrewnid 0 1", "line 3: unknown word 'rewnid'. Did you mean rewind?"),
        ("decode 0 9", "line 1: cannot read `decode 0 9`. Write `decode SEQ:COUNT"),
        ("decode 4:1", "there is no sequence 4"),
        ("decode 0:0", "1 or more"),
        ("decode 0:1 0:2", "twice"),
        ("decode 0:300", "Raise `length`"),
        ("decode 0:1\nwindow 2", "line 2: set window once"),
        ("window 1000", "from 0 to 256"),
        ("decode 0:1; reopen window 257", "from 0 to 256"),
        ("decode 0:1; restore into 1", "nothing has been saved"),
        ("decode 0:1; save all; restore into 1", "`all` into `all`"),
        ("only qwen53", "line 1: unknown architecture"),
        ("format 3", "Upgrade"),
        ("decode 0+0:1", "twice"),
        ("decode 0:1 0+1:1", "put shared tokens first"),
        ("decode 0:2 gap 1 at 2", "a gap comes before"),
        ("decode 0:2x2 gap 1", "an image cannot have one"),
        ("decode 0:20x20", "Raise `length`"),
        ("decode 0:1; shift 0 from 0 by 999999999", "1 to 1000000 positions"),
        ("decode 0:1; divide 0 from 0 by 0", "1 or more"),
        ("decode 0:1; remove 0 from 3 to 3", "end after its start"),
        ("decode 0:1; misuse ask 3", "3 is a valid id"),
        ("# nothing", "decodes nothing"),
        ("clear\n" * 2001, "line 2001: a scenario may have 2000 steps"),
    ],
)
def test_a_mistake_names_its_line(text, words):
    with pytest.raises(LlamarollError) as raised:
        parse.parse(text, Path("s.txt"))
    assert words in str(raised.value)


def test_an_endless_file_is_refused_at_once():
    with pytest.raises(LlamarollError, match="256 KiB"):
        parse.load(Path("/dev/zero"))


@settings(deadline=None)
@given(st.integers(), st.sampled_from([walk, walk, damage_walk]), st.sampled_from([(), (), WIDE, (0, 128, 129, 256)]))
def test_what_the_fuzzer_writes_reads_back(seed, make, windows):
    settings, script = make(str(seed), long_range=True, modes=(True,) if windows else (False,), windows=windows)
    read = parse.parse(str(Scenario("s", (*script, steps.Decode((steps.Chunk(0, 1),)))).fixed(settings)), Path("s"))
    assert (read.steps[:-1], read.variants()) == (script, [settings])


def test_a_mode_has_only_its_own_variants():
    scenario = parse.parse("decode 0:1", Path("s"))
    assert scenario.in_mode(replay=False).variants() == [each for each in scenario.variants() if not each.replay]


WORDS = [
    "decode",
    "abort",
    "save",
    "restore",
    "same",
    "fork",
    "into",
    "as",
    "all",
    "after",
    "cut",
    "0",
    "1:2",
    "٣",
    ";",
    "\n",
]


@settings(deadline=None)
@given(st.lists(st.sampled_from(WORDS) | st.text(max_size=3)))
def test_any_text_is_read_or_refused(words):
    with contextlib.suppress(LlamarollError):
        assert parse.parse(" ".join(words), Path("s")).steps


def test_format_2_still_reads_the_same():
    scenario = parse.load(support.ROOT / "tests/data/scenario-format-2.txt")
    assert str(scenario) == Path(scenario.path).read_text()
    typed = parse.parse("Decode 0 + 1 : 4 \N{MULTIPLICATION SIGN} 3, 2:5V", Path("s"))
    assert str(typed.steps[0]) == "decode 0+1:4x3 2:5v"


def test_every_kind_of_step_can_be_read():
    read = {type(step) for path in (support.ROOT / "tests/data").glob("scenario-*") for step in parse.load(path).steps}
    assert read == set(typing.get_args(steps.Step))


def test_format_1_still_reads_the_same():
    scenario = parse.load(support.ROOT / "tests/data/scenario-format-1.txt")
    assert str(scenario) == Path(scenario.path).read_text().replace("format 1", "format 2", 1)
    assert [steps.token(7, position, 128) for position in range(4)] == [95, 105, 108, 58]
