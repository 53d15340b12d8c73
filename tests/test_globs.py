import pytest

import pillion
from pillion import globs


@pytest.mark.parametrize(
    ("name", "patterns", "expected"),
    [
        ("val/top/1", "val/*", True),
        ("acc[0]", ["loss", "acc[0]"], True),
        ("l", "loss", False),
        ("Loss", ["loss"], False),
        ("loss", [], False),
    ],
)
def test_a_name_matches_a_glob_or_itself(name, patterns, expected):
    assert globs.matches(name, patterns) is expected


def test_one_pattern_needs_no_list_and_anything_but_text_is_refused():
    assert globs.checked("include", "a*", "globs") == globs.checked("include", iter(["a*"]), "globs") == ("a*",)
    with pytest.raises(pillion.PillionError, match="include takes globs, not None"):
        globs.checked("include", None, "globs")
