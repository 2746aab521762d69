"""The photos that a user names, as files or folders, and what each is called in the answers."""

from collections.abc import Sequence
from pathlib import Path

from lowvit.data.sources.file_kinds import is_misnamed_image, is_photo
from lowvit.data.sources.folders import walk
from lowvit.errors import LowvitError


def list_photos(given: Sequence[Path], out: Path | None, is_mirrored: bool) -> list[tuple[str, Path]]:
    """Names start from a lone folder. Otherwise they are paths as given, unless ``out`` mirrors them.

    Photos that lowvit cannot read are listed too, so that they are named later.
    """
    photos = []
    for path in given:
        start = path.resolve().name if is_mirrored else path.as_posix()
        if path.is_dir():
            inside = (
                out.resolve().relative_to(path.resolve()) if out and path.resolve() in out.resolve().parents else None
            )
            found = [name for name, entry in walk(path) if is_photo(name) or is_misnamed_image(entry)]
            if not (found := [name for name in found if inside not in Path(name).parents]):
                raise LowvitError(f"{path} holds no images. Give a folder of photos.")
            photos += [(name if len(given) == 1 else Path(start, name).as_posix(), path / name) for name in found]
        elif path.exists():
            photos.append((path.name if is_mirrored else start, path))
        else:
            raise LowvitError(f"Could not read {path}: there is no such file or folder. Check its spelling.")
    return photos
