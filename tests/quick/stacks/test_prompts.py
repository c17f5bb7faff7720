import pytest

from dltop.stacks.prompts import prompt_in


@pytest.mark.parametrize(
    ("stack", "waits"),
    [
        ([("/lib/python3.12/selectors.py", "select"), ("/site-packages/ipykernel/kernelapp.py", "start")], True),
        ([("/tmp/cell.py", "<module>"), ("/site-packages/IPython/core/interactiveshell.py", "run_code")], False),
        ([("/lib/python3.12/cmd.py", "cmdloop"), ("/code/train.py", "step")], True),
        ([("/code/train.py", "step"), ("/lib/python3.12/pdb.py", "_run")], False),
        ([("/code/code.py", "load")], False),
        (
            [
                ("/site-packages/IPython/core/magics/execution.py", "time"),
                ("/site-packages/IPython/core/interactiveshell.py", "run_code"),
            ],
            False,
        ),
        (
            [
                ("/site-packages/prompt_toolkit/application.py", "run"),
                ("/site-packages/IPython/terminal/shell.py", "interact"),
            ],
            True,
        ),
        (
            [
                ("/site-packages/ipykernel/kernelbase.py", "_input_request"),
                ("/site-packages/IPython/core/shell.py", "run_code"),
            ],
            True,
        ),
    ],
)
def test_a_prompt_is_told_from_what_it_runs(stack, waits):
    assert bool(prompt_in(stack)) == waits
