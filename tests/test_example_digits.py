"""The digits example learns, with either layer."""

import re
import runpy
from pathlib import Path

import pytest
from flax_layers import needs_nnx

EXAMPLE = Path(__file__).parents[1] / "examples" / "train_digits.py"
pytestmark = needs_nnx


@pytest.fixture(scope="module")
def main():
    return runpy.run_path(str(EXAMPLE))["main"]


@pytest.mark.parametrize("norm", ["batch", "group"])
def test_reports_a_high_held_out_accuracy(main, norm, capsys):
    main(["--norm", norm, "--epochs", "4"])
    right, total = re.search(r"\((\d+) of (\d+) images\)", capsys.readouterr().out).groups()
    assert int(right) / int(total) > 0.95


def test_refuses_zero_epochs(main, capsys):
    with pytest.raises(SystemExit):
        main(["--epochs", "0"])
    assert "--epochs must be at least 1" in capsys.readouterr().err
