"""One interface to files in directories and in zip archives."""

import io
import os
import re
import unicodedata
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from pathlib import Path, PureWindowsPath
from typing import IO, NamedTuple
from urllib.parse import unquote

from satclf.utils import InputError, format_list, require_path

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".jp2")
IGNORED_NAMES = ("__macosx", "thumbs.db", "desktop.ini", "__pycache__")
SIDECAR_SUFFIXES = (".aux.xml", ".ovr", ".tfw", ".jgw", ".pgw", ".wld", ".prj")
ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)  # RuntimeError means encryption.
_SURROGATE_REPLACEMENTS = {0xDC00 + byte: chr(byte) if byte > 0xA0 else f"%{byte:X}" for byte in range(0x80, 0x100)}
_UPLOAD_PREFIX = re.compile(r"(?:(?<=/upload/)(?:\d+/)?|(?:^|(?<=/))(?=\d*[a-f]))[0-9a-f]{8}-(?=[^/]+$)")
_SPLIT_REGEX = re.compile(r"(?:(train)(?:ing)?|(val)(?:id|idation)?|(test)(?:ing)?)(?:[ _-]?(?:set|data|images|\d+))?")


class File(NamedTuple):
    """A file on disk, a `member` of the archive at `path`, or `content` that is already in memory."""

    path: str
    member: str = ""
    content: bytes | None = None

    def __str__(self) -> str:
        return decode_name(f"{self.path}/{self.member}" if self.member else self.path)

    def exists(self) -> bool:
        return self.member in _get_archive(self.path).members if self.member else os.path.isfile(self.path)

    def has_sidecar(self) -> bool:
        """Return whether a world file or GDAL's auxiliary file can georeference this PNG or JPEG."""
        stem = os.path.splitext(self.path)[0]
        paths = [f"{self.path}w", f"{self.path}.aux.xml", *(stem + suffix for suffix in SIDECAR_SUFFIXES)]
        paths += [stem + suffix.upper() for suffix in SIDECAR_SUFFIXES]
        return not self.member and any(map(os.path.isfile, paths))

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        if self.content is not None:
            yield io.BytesIO(self.content)
        elif not self.member:
            with open(self.path, "rb") as stream:
                yield stream
        else:
            try:
                archive = _get_archive(self.path)
                with archive.zip_file.open(archive.members[self.member]) as stream:
                    yield stream
            except ARCHIVE_ERRORS as error:
                raise InputError(f"{self} cannot be extracted ({error}).") from error

    def read(self) -> bytes:
        with self.open() as stream:
            return stream.read()

    def read_text(self, encoding: str = "utf-8-sig", hint: str = "Save it as UTF-8.") -> str:
        try:
            return self.read().decode(encoding).removeprefix("\ufeff")
        except UnicodeError as error:
            raise InputError(f"{self} is not {encoding.removesuffix('-sig').upper()} text. {hint}") from error
        except LookupError as error:
            raise InputError(f"encoding must name a text codec; got encoding={encoding!r}.") from error

    def get_parent(self) -> Directory:
        if self.member:
            return Directory(self.path, subdirectory=self.member.rpartition("/")[0])
        return Directory(os.path.dirname(self.path) or ".")


class _BufferedFile(File):
    """A file whose name GDAL cannot open. It is read through `content`, which is loaded on each use."""

    @property
    def content(self) -> bytes:
        return File(self.path, self.member).read()


def create_file(path: str, member: str = "") -> File:
    """Return a `File` that every decoder can open, whatever its name."""
    raw_member = _get_archive(path).members[member].filename if member else ""
    is_portable = decode_name(path) == path and not raw_member.startswith(("/", "\\", ".\\"))
    return (File if is_portable else _BufferedFile)(path, member)


class _Archive(NamedTuple):
    zip_file: zipfile.ZipFile
    members: dict[str, zipfile.ZipInfo]  # By normalised name: `a\x.tif` and `./a/x.tif` are `a/x.tif`, as in GDAL.


def _get_archive(path: str) -> _Archive:
    stat_result = os.stat(path)
    return _open_archive(os.path.abspath(path), stat_result.st_mtime_ns, stat_result.st_size)


@lru_cache(maxsize=4)
def _open_archive(path: str, *_version: int) -> _Archive:
    try:
        zip_file = zipfile.ZipFile(path)
    except zipfile.BadZipFile as error:
        raise InputError(f"{path} is a corrupt zip archive ({error}). Download or create it again.") from error
    members = {info.filename.replace("\\", "/").removeprefix("./").lstrip("/"): info for info in zip_file.infolist()}
    return _Archive(zip_file, {name: info for name, info in members.items() if name and not name.endswith("/")})


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def strip_image_suffix(name: str) -> str:
    """Remove an image's suffix. Other dots are kept, as in `1__scene__-122.3_37.7`."""
    return name.rpartition(".")[0] if is_image_name(name) else name


def parse_split_name(name: str) -> str | None:
    """Return the split that a directory name or a table cell denotes, or None.

    >>> parse_split_name("Validation"), parse_split_name("train_images"), parse_split_name("forest")
    ('val', 'train', None)
    """
    match = _SPLIT_REGEX.fullmatch(name.strip().lower())
    return match[match.lastindex or 0] if match else None


def _is_ignored(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in IGNORED_NAMES or name.lower().endswith(SIDECAR_SUFFIXES)


def resolve_path(path: str | os.PathLike[str]) -> File | Directory:
    """Return the file or directory at `path`, which may be in an archive, as in `download.zip/labels.csv`."""
    expanded_path = Path(os.path.expanduser(path))
    for archive in (expanded_path, *expanded_path.parents):
        if archive.suffix.lower() == ".zip" and archive.is_file():
            member = "/".join(expanded_path.relative_to(archive).parts)
            if member in _get_archive(str(archive)).members:
                return create_file(str(archive), member)
            if not member or Directory(str(archive), member).names:
                return Directory(str(archive), member)
    return Directory(str(expanded_path)) if os.path.isdir(require_path(path)) else create_file(str(expanded_path))


class Directory:
    """A directory on disk, a zip archive, or a `subdirectory` of an archive."""

    def __init__(self, path: str, subdirectory: str = "") -> None:
        self.path = path
        self.is_archive = os.path.isfile(path)
        self._absolute_path = os.path.abspath(path)  # The working directory may change before chips are decoded.
        self._prefix = f"{subdirectory}/" if subdirectory else ""

    def __str__(self) -> str:
        return f"{self.path}/{self._prefix}".rstrip("/")

    @cached_property
    def names(self) -> list[str]:
        """The sorted, `/`-separated relative paths of all files, except hidden, system and sidecar files."""
        return sorted(self._paths)

    @cached_property
    def image_names(self) -> list[str]:
        return [name for name in self.names if is_image_name(name)]

    @cached_property
    def _paths(self) -> dict[str, str]:
        """By name: the member of the archive, or the relative path on disk."""
        if self.is_archive:
            members = (name for name in _get_archive(self.path).members if name.startswith(self._prefix))
            return {
                name.removeprefix(self._prefix): name for name in members if not any(map(_is_ignored, name.split("/")))
            }
        paths: dict[str, str] = {}
        for path in _walk_files(self.path, "", ()):
            if paths.setdefault(name := decode_name(path), path) != path:
                raise InputError(f"{self} has the name {name} in two encodings. Rename one of the files.")
        return paths

    def get_file(self, name: str) -> File:
        if self.is_archive:
            return create_file(self._absolute_path, self._paths[name])
        # An unlisted directory stays so: a table may name a few files of a large tree.
        return create_file(os.path.join(self._absolute_path, vars(self).get("_paths", {}).get(name, name)))

    def find_image(self, raw_name: str) -> str | None:
        """Return the name of the image that a table or an annotation refers to, or None if there is none.

        `raw_name` may differ in case, omit the suffix, be an absolute path from another machine, or have
        Label Studio's prefix.
        """
        name = raw_name.replace("\\", "/").removeprefix("./")
        if name in self._paths if self.is_archive else os.path.isfile(os.path.join(self.path, name)):
            return name
        matches = self._match_path(name)
        if not matches and (prefix := _UPLOAD_PREFIX.search(name)):
            matches = self._match_path(unquote(name[prefix.end() :]))
        if not matches and "/local-files/?d=" in name:
            matches = self._match_path("/" + unquote(name.partition("?d=")[2]))
        if len(matches) > 1:
            raise InputError(f"{raw_name} could be any of {format_list(matches)} in {self}. Use its path and suffix.")
        return matches[0] if matches else None

    def _match_path(self, name: str) -> list[str]:
        *parents, basename = (key := _normalise_path(name)).split("/")
        # Either path may have more leading directories than the other.
        tails = ("/" + "/".join([*parents[start:], basename]) for start in range(len(parents) + 1))
        matches = next(filter(None, map(self._images_by_tail.get, (*tails, key))), None)
        is_external = PureWindowsPath(name).anchor and parents and parents[-1] not in self._directory_names
        if not matches and is_external and not parse_split_name(parents[-1]):
            matches = self._images_by_tail.get(basename)
        return matches or []

    @cached_property
    def _images_by_tail(self) -> dict[str, list[str]]:
        """The images whose path ends with each key, with or without the suffix. A whole path starts with `/`."""
        index: dict[str, list[str]] = defaultdict(list)
        for name in self.image_names:
            for path in (_normalise_path(name), _normalise_path(strip_image_suffix(name))):
                index[f"/{path}"].append(name)
                while path:
                    index[path].append(name)
                    path = path.partition("/")[2]
        return index

    @cached_property
    def _directory_names(self) -> set[str]:
        return {component for name in self.image_names for component in _normalise_path(name).split("/")[:-1]}


def decode_name(name: str) -> str:
    """Replace each byte that is not UTF-8, which Python holds as a surrogate, with its Latin-1 letter or `%XX`."""
    return name if name.isascii() else name.translate(_SURROGATE_REPLACEMENTS)


def _normalise_path(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _walk_files(path: str, prefix: str, ancestors: tuple[str, ...]) -> Iterator[str]:
    if (real_path := os.path.realpath(path)) in ancestors:  # A symbolic link forms a cycle.
        return
    with os.scandir(path) as entries:
        for entry in entries:
            if _is_ignored(entry.name):
                continue
            if entry.is_dir():
                yield from _walk_files(entry.path, f"{prefix}{entry.name}/", (*ancestors, real_path))
            else:
                yield prefix + entry.name
