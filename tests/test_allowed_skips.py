import pytest

TESTS = """
import pytest

def test_allowed():
    pytest.skip("needs a unicorn")

@pytest.mark.skip(reason="forgotten")
def test_marked():
    pass

def test_skips_itself():
    pytest.skip("needs a unicorn, or two")
"""


@pytest.mark.parametrize(
    ("options", "outcomes"),
    [
        ([], {"skipped": 4}),
        (["--allowed-skips=list.txt"], {"skipped": 1, "failed": 1, "errors": 2}),
    ],
)
def test_a_skip_that_is_not_listed_fails(pytester, options, outcomes):
    pytester.makepyfile(test_some=TESTS, test_module="import pytest\npytest.importorskip('absent')")
    pytester.maketxtfile(list="needs a unicorn")
    plugin = ["-p", "tests.support.skips", "--continue-on-collection-errors"]
    pytester.runpytest_inprocess(*plugin, *options).assert_outcomes(**outcomes)
