import pytest

from llamaroll.source.three_way import by_words

BEFORE = "first\nif (a && b) {\n    run(x, y);\n}\nlast\n"


def edit(*pairs):
    text = BEFORE
    for old, new in pairs:
        assert old in text
        text = text.replace(old, new)
    return text


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (("(a", "(ready && a"), ("b)", "c)")),
        (("x,", "model.x,"), ("y)", "y + 1)")),
        (("first\n", ""), ("if (", "// why\nif (")),
        (("first", "start"), ("last", "end")),
    ],
)
def test_changes_to_different_words_are_merged(theirs, ours):
    assert by_words(edit(theirs), BEFORE, edit(ours)) == edit(theirs, ours)


def test_lines_that_both_add_follow_each_other():
    merged = by_words(edit(("last", "one();\nlast")), BEFORE, edit(("last", "two();\nlast")))
    assert merged == edit(("last", "one();\ntwo();\nlast"))


def test_a_change_that_both_made_is_made_once():
    assert by_words(edit(("x", "z")), BEFORE, edit(("x", "z"))) == edit(("x", "z"))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (("x", "p"), ("x", "q")),
        (("y)", "y + 1)"), ("y)", "y * 2)")),
        (("if (a && b) {\n    run(x, y);\n}\n", ""), ("y)", "y + 1)")),
    ],
)
def test_changes_to_the_same_word_conflict(theirs, ours):
    assert by_words(edit(theirs), BEFORE, edit(ours)) is None
