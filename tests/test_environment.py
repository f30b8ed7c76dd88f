import os
import subprocess
import sys
from pathlib import Path

KERNEL_TEST = "test_attend.py::test_the_schedule_has_every_item_once_and_long_ones_first[shape0]"


def test_a_kernel_test_runs_alone():
    """Workers inherit their environment, which hides a variable that is set too late."""
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", f"tests/kernels/{KERNEL_TEST}"],
        cwd=Path(__file__).parents[1],
        env={name: x for name, x in os.environ.items() if not name.startswith("TRITON_")},
        capture_output=True,
        text=True,
    )
    assert "1 passed" in done.stdout, done.stdout
