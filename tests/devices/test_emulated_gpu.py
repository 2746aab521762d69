import subprocess
import sys
from pathlib import Path


def test_everything_runs_on_a_second_device(tmp_path):
    tests = Path(__file__).with_name("on_emulated_gpu.py")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"--basetemp={tmp_path}", tests]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout + result.stderr
