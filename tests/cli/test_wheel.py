import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[2]
READ_AT_RUN_TIME = ("**/*.py", "**/*.[ch]", "**/Makefile", "**/*.html", "**/*.[jt]s", "**/CMakeLists.txt", "**/*.npz")


def test_the_wheel_holds_every_file_that_is_read_at_run_time(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        held = set(archive.namelist())
    for pattern in READ_AT_RUN_TIME:
        needed = {path.relative_to(ROOT / "src").as_posix() for path in (ROOT / "src").glob(pattern)}
        assert needed and needed <= held
