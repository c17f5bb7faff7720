import random

import pytest
from dltop.record.stillness import Stillness, at_prompt


def still_after(places):
    stillness = Stillness(0)
    for second, place in enumerate(places):
        stillness.see(place, second)
    return len(places) - 1 - stillness.since


def test_a_loop_over_a_few_lines_stands_still_even_if_one_of_them_is_rare():
    chance = random.Random(0)
    assert still_after([*chance.choices(range(5), k=90), 99, 0, 1]) > 85


def test_code_that_keeps_changing_does_not():
    chance = random.Random(0)
    assert still_after(chance.choices(range(40), k=200)) < 15


def test_one_long_call_after_another_is_progress():
    assert still_after([1] * 25 + [2] * 25 + [3] * 11) == 10


@pytest.mark.parametrize(
    ("stack", "waits"),
    [
        ([("/lib/python3.12/selectors.py", "select"), ("/site-packages/ipykernel/kernelapp.py", "start")], True),
        ([("/tmp/cell.py", "<module>"), ("/site-packages/IPython/core/interactiveshell.py", "run_code")], False),
        ([("/lib/python3.12/cmd.py", "cmdloop"), ("/code/train.py", "step")], True),
        ([("/code/train.py", "step"), ("/lib/python3.12/pdb.py", "_run")], False),
        ([("/code/code.py", "load")], False),
        (
            [("/lib/IPython/core/magics/execution.py", "time"), ("/lib/IPython/core/interactiveshell.py", "run_code")],
            False,
        ),
        ([("/lib/prompt_toolkit/application.py", "run"), ("/lib/IPython/terminal/shell.py", "interact")], True),
        ([("/lib/ipykernel/kernelbase.py", "_input_request"), ("/lib/IPython/core/shell.py", "run_code")], True),
    ],
)
def test_a_prompt_is_told_from_what_it_runs(stack, waits):
    assert at_prompt(stack) == waits
