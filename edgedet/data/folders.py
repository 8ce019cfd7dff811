"""Finding a dataset's files, when the paths in it were written on another computer."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import takewhile
from pathlib import Path

from edgedet.errors import EdgedetError
from edgedet.media.images import IMAGE_SUFFIXES

MAX_FOLDERS = 100_000
MAX_PATH_NAMES = 20  # The most names of a foreign path that are tried.
UNNAMED = "all"  # The split of files whose names and folders do not say.

_MAX_DEPTH = 100  # Of a path that is searched for in any case. It bounds the recursion.
_SPLIT = re.compile(
    r"(?<![a-z])(?:(?P<trainval>train[-_]?val)|(?P<train>train(?:ing)?)"
    r"|(?P<val>(?:mini)?val(?:id(?:ation)?)?)|(?P<test>test(?:ing)?))(?:set|data)?(?![a-z])"
)
_IMAGE_WORD = re.compile(r"(?<![a-z])(?:(?:jpeg|png)?images?|imgs?)(?![a-z])")
_LABEL_WORD = re.compile(r"(?<![a-z])(?:labels?|annot(?:ation)?s?|anns?|xmls?)(?![a-z])")


def split_name(*parts: str) -> str:
    """Return the split named by the last of `parts` that names one, as "val" for `valid2017`."""
    for part in reversed(parts):
        if found := list(_SPLIT.finditer(_words(part))):
            return str(found[-1].lastgroup)
    return UNNAMED


def without_split(name: str) -> str:
    """Return the rest of a name in lower case, as "signs_" for `Signs_val`."""
    return _SPLIT.sub("", _words(name))


def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def path_parts(text: str) -> list[str]:
    """Split a path that may come from Windows."""
    return [part for part in re.split(r"[/\\]", text) if part not in ("", ".")]


def path_candidates(text: str, bases: Sequence[Path], droppable: int | None = None) -> list[Path]:
    """Return where a path that was written on another computer may lead, the likeliest first.

    The path is tried as it is written, then without its leading names, as long as the rest still
    names the same split.

    Args:
        bases: The folders that a relative path may start from.
        droppable: The most names to drop from a relative path. By default, any number.
    """
    parts = path_parts(text)
    starts_elsewhere = re.match(r"[/\\~]|[a-zA-Z]:|\.\.", text)
    if droppable is None or starts_elsewhere:
        droppable = len(parts)
    tails = [parts[at:] for at in range(len(parts))[-MAX_PATH_NAMES:] if at <= droppable]
    split = split_name(*parts[-3:])
    tails = [tail for tail in tails if ".." not in tail and split_name(*tail[-3:]) == split]
    options = [os.path.expanduser(text.replace("\\", "/")), *("/".join(tail) for tail in tails)]
    if parts[:1] == [".."] and len(parts) > 1:  # Roboflow's ../train is in the dataset's folder.
        options.insert(0, "/".join(parts[1:]))
    return [Path(os.path.normpath(base / option)) for option in options for base in bases]


def shared_start(paths: Iterable[Sequence[str]]) -> int:
    """Return how many leading names all `paths` have in common."""
    columns = zip(*paths, strict=False)
    return len(list(takewhile(lambda names: len(set(names)) == 1, columns)))


def is_image(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES


def read_text(path: str | Path) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise EdgedetError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_start(path: str | Path, size: int) -> bytes:
    """Return a file's first bytes, to tell its kind by. ASCII text in UTF-16 reads as ASCII."""
    if not os.path.isfile(path):
        return b""
    with open(path, "rb") as stream:
        return stream.read(size).replace(b"\0", b"")


def read_lines(path: str | Path) -> list[str]:
    """Return the stripped lines of a list, without the blank ones."""
    return [line.strip() for line in read_text(path).split("\n") if line.strip()]


class Tree:
    """The files in and around a dataset's folder. Each folder is listed once."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.closed: list[str] = []  # Folders in the root that we may not list.
        self._listings: dict[str, tuple[list[str], list[str]]] = {}
        self._indices: dict[tuple[str, bool], dict[str, str]] = {}
        self._worded: dict[tuple[Path, re.Pattern[str]], dict[str, list[str]]] = {}

    def folders(self, top: Path | None = None) -> list[Path]:
        """Return `top`, by default the root, and the folders below it, the nearest first."""
        top = top or self.root
        found, seen = [top], {os.path.realpath(top)}
        for folder in found:
            for name in self._list(str(folder))[1]:
                if (real := os.path.realpath(folder / name)) not in seen:
                    seen.add(real)
                    found.append(folder / name)
            if len(found) > MAX_FOLDERS:
                raise EdgedetError(
                    f"{top} holds over {MAX_FOLDERS:,} folders. Give the dataset's own folder."
                )
        return found

    def names(self, folder: Path) -> list[str]:
        """Return the sorted names of the files in `folder`, which need not exist."""
        return self._list(str(folder))[0]

    def files(self, folder: Path, *suffixes: str) -> list[Path]:
        """Return the files in `folder` whose lower-case names end in one of `suffixes`."""
        return [folder / name for name in self.names(folder) if name.lower().endswith(suffixes)]

    def images(self, folder: str | Path) -> list[str]:
        folder = str(folder)
        return [os.path.join(folder, name) for name in self._list(folder)[0] if is_image(name)]

    def has_images(self, folder: Path) -> bool:
        return any(map(is_image, self.names(folder)))

    def children(self, folder: Path) -> list[Path]:
        return [folder / name for name in self._list(str(folder))[1]]

    def child(self, folder: Path, *names: str) -> Path | None:
        """Return the first of the lower-case `names` that is a folder in `folder`, in any case."""
        children = {name.lower(): name for name in self._list(str(folder))[1]}
        return next((folder / children[name] for name in names if name in children), None)

    def locate(self, path: Path) -> Path | None:
        """Return the file or folder `path`, in any case, if it exists."""
        if os.path.exists(path):
            return path
        if len(path.parts) > _MAX_DEPTH or path == path.parent:
            return None
        folder = self.locate(path.parent)
        if folder is None:
            return None
        found = self.find(folder, path.name)
        return Path(found) if found else self.child(folder, path.name.lower())

    def locate_first(self, paths: Iterable[Path]) -> Path | None:
        """Return the first of `paths` that `locate` finds."""
        return next(filter(None, map(self.locate, paths)), None)

    def up_to_root(self, folder: Path) -> list[Path]:
        """Return `folder` and the folders that hold it, as far as the root."""
        return [place for place in (folder, *folder.parents) if place.is_relative_to(self.root)]

    def label_folders(self, folder: Path) -> list[Path]:
        """Return where the labels of the images in `folder` may be, the likeliest first."""
        places = [*self._counterparts(folder, _IMAGE_WORD, _LABEL_WORD), folder]
        places += self._children_called(folder, _LABEL_WORD)
        if folder != self.root and (beside := self._children_called(folder.parent, _LABEL_WORD)):
            places += [labels / folder.name for labels in beside]
            if sum(map(self.has_images, self.children(folder.parent))) == 1:
                places += beside
        return places

    def image_folders(self, folder: Path) -> list[Path]:
        """Return where the images of the labels in `folder` may be, the likeliest first."""
        places = [folder, *self._counterparts(folder, _LABEL_WORD, _IMAGE_WORD)]
        places += self._children_called(folder, _IMAGE_WORD)
        if _LABEL_WORD.fullmatch(folder.name.lower()):
            places.append(folder.parent)
        if _LABEL_WORD.fullmatch(folder.parent.name.lower()):
            places.append(folder.parent.parent / folder.name)
        if not any(map(self.has_images, places)):
            places += self._children_called(folder.parent, _IMAGE_WORD)
        if not any(map(self.has_images, places)) and folder != self.root:
            places += [
                other
                for other in self.children(folder.parent)
                if self.split_of(other) == self.split_of(folder) and not self.files(other, ".xml")
            ]
        return list(filter(self.has_images, dict.fromkeys(places)))

    def _children_called(self, folder: Path, word: re.Pattern[str]) -> list[Path]:
        return [folder / name for name in self._with_word(folder, word).get("", ())]

    def _counterparts(
        self, folder: Path, word: re.Pattern[str], other: re.Pattern[str]
    ) -> list[Path]:
        """Swap `word` in a path for `other`: a/train_images/b gives a/train_labels/b."""
        swapped, parts = [], folder.parts
        for at in reversed(range(1, len(parts))):
            rest, count = word.subn("", _words(parts[at]))
            if count:
                names = self._with_word(Path(*parts[:at]), other).get(rest, ())
                swapped += [Path(*parts[:at], name, *parts[at + 1 :]) for name in names]
        return list(filter(None, map(self.locate, swapped)))

    def _with_word(self, folder: Path, word: re.Pattern[str]) -> dict[str, list[str]]:
        """Return the names of the folders in `folder` that hold `word`, by the rest of them."""
        if (folder, word) not in self._worded:
            found = self._worded[folder, word] = {}
            for name in sorted(self._list(str(folder))[1], key=lambda n: n.lower() != "labels"):
                rest, count = word.subn("", _words(name))
                if count:
                    found.setdefault(rest, []).append(name)
        return self._worded[folder, word]

    def find(self, folder: str | Path, name: str) -> str | None:
        """Return the file `name` in `folder`, forgiving case and Unicode form as macOS does."""
        index = self._index(str(folder), stems=False)
        found = index.get(name) or index.get(fold(name))
        return found and os.path.join(folder, found)

    def find_image(self, folders: Iterable[Path], stem: str) -> str | None:
        """Return the first image called `stem`, with any suffix."""
        for folder in folders:
            index = self._index(str(folder), stems=True)
            if found := index.get(stem) or index.get(fold(stem)):
                return os.path.join(folder, found)
        return None

    def split_of(self, path: Path) -> str:
        """Return the split that a path below the root names, or else that the root does."""
        root_name = self.root.name.lower().rstrip("0123456789")
        names = path.relative_to(self.root).parts
        if _SPLIT.fullmatch(root_name):  # As val2017 is, and my_test_data is not.
            return split_name(self.root.name, *names)
        return split_name(*names)

    def _list(self, folder: str) -> tuple[list[str], list[str]]:
        if folder not in self._listings:
            try:
                entries = [
                    e for e in os.scandir(folder) if not e.name.startswith((".", "__MACOSX"))
                ]
            except (OSError, ValueError) as problem:
                entries = []
                if isinstance(problem, PermissionError) and Path(folder).is_relative_to(self.root):
                    self.closed.append(folder)
            self._listings[folder] = (
                sorted(entry.name for entry in entries if not entry.is_dir()),
                sorted(entry.name for entry in entries if entry.is_dir()),
            )
        return self._listings[folder]

    def _index(self, folder: str, *, stems: bool) -> dict[str, str]:
        """Map names, or the `stems` of images, to file names: as they are, and folded."""
        if (folder, stems) not in self._indices:
            names = self._list(folder)[0][::-1]  # The first of a name wins.
            if stems:
                exact = {os.path.splitext(name)[0]: name for name in names if is_image(name)}
            else:
                exact = {name: name for name in names}
            self._indices[folder, stems] = {fold(k): name for k, name in exact.items()} | exact
        return self._indices[folder, stems]


def fold(name: str) -> str:
    """Return a name in the form in which case and Unicode composition do not count."""
    return unicodedata.normalize("NFC", name).casefold()
