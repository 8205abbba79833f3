"""Writes a model as one file or as shards: all of it or nothing, and never over its input."""

import logging
import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from quantkit.errors import ArgumentError, StorageError
from quantkit.files import atomic_path, check_not_in_use, check_replaceable
from quantkit.format.header import ALIGNMENT_KEY, aligned
from quantkit.format.report import readable_size
from quantkit.format.room import require_room
from quantkit.format.shards import SPLIT_COUNT, SPLIT_KEYS, SPLIT_NUMBER, SPLIT_TENSORS
from quantkit.format.values import Field, ValueType
from quantkit.format.writer import Keys, TensorSource, alignment_of, pack_header, write_data

_MOST_SHARDS = 0xFFFF  # split.count is a uint16
_LOG = logging.getLogger("quantkit")


@dataclass(frozen=True)
class OutputFile:
    path: Path
    header: bytes
    tensors: Sequence[TensorSource]
    alignment: int

    @property
    def size(self) -> int:
        sizes = [len(self.header), *(tensor.nbytes for tensor in self.tensors)]
        return sum(aligned(size, self.alignment) for size in sizes)


@dataclass(frozen=True)
class Output:
    path: Path
    shard_size: int | None = None
    """The most bytes of a file. A model that needs several is NAME-00001-of-0000N.gguf and so on."""

    @property
    def _stem(self) -> str:
        return self.path.stem if self.path.suffix.lower() == ".gguf" else self.path.name

    def _earlier_file(self) -> Path | None:
        """The most private one that was written to this name, whole or in any number of shards."""
        is_shard = re.compile(re.escape(self._stem) + r"-\d{5}-of-\d{5}\.gguf").fullmatch
        with suppress(OSError):
            found = [path for path in self.path.parent.iterdir() if path == self.path or is_shard(path.name)]
            return min(found, key=lambda path: (path.stat().st_mode & 0o077).bit_count(), default=None)
        return None

    def check_place(self) -> None:
        if os.path.isdir(self.path) or not os.path.isdir(self.path.parent):
            raise StorageError(f"Cannot write {self.path}. Give a file's name, in a folder that exists.")
        check_replaceable(self.path)

    def lay_out(self, metadata: Keys, tensors: Sequence[TensorSource]) -> list[OutputFile]:
        keys = {key: value for key, value in metadata.items() if key not in SPLIT_KEYS}
        alignment = alignment_of(self.path, keys)
        whole = OutputFile(self.path, pack_header(self.path, keys, tensors), tensors, alignment)
        if self.shard_size is None or whole.size <= self.shard_size:
            return [whole]
        # Each shard is a GGUF file of its own, so each states how it is aligned.
        later = {key: value for key, value in keys.items() if key == ALIGNMENT_KEY}
        first_size, later_size = (len(pack_header(self.path, k | _split_keys(), [])) for k in (keys, later))
        groups = _groups(tensors, self.shard_size, first_size, later_size, alignment)
        if len(groups) > _MOST_SHARDS:
            raise ArgumentError(f"{self.path} would have {len(groups):,} shards. Give a larger --shard-size.")
        if len(groups) == 1:
            return [whole]
        files = []
        for number, group in enumerate(groups):
            path = self.path.with_name(f"{self._stem}-{number + 1:05}-of-{len(groups):05}.gguf")
            stated = (later if number else keys) | _split_keys(number, len(groups), len(tensors))
            files.append(OutputFile(path, pack_header(path, stated, group), group, alignment))
        return files

    def check(self, files: Sequence[OutputFile], inputs: Iterable[Path]) -> None:
        """Refuse what is bound to fail or to do harm, before the work."""
        self.check_place()
        for file in files:
            check_replaceable(file.path)
        check_not_in_use([file.path for file in files], inputs)
        require_room(self.path.parent, sum(file.size for file in files))

    def write(self, files: Sequence[OutputFile], progress: Callable[[int, int], None] | None = None) -> None:
        """`progress` is given the tensor bytes written and their total."""
        if self.shard_size and (large := sum(file.size > self.shard_size for file in files)):
            _LOG.warning("%d file(s) will exceed --shard-size, as a tensor or a header is never cut.", large)
        total, before = sum(tensor.nbytes for file in files for tensor in file.tensors), 0

        def advance(done: int, _: int) -> None:
            if progress:
                progress(before + done, total)

        renamed: list[Path] = []
        earlier = self._earlier_file()
        try:
            with ExitStack() as renames:  # the first shard, by which a model is known, appears last
                for file in files:
                    renames.push(_on_success(renamed.append, file.path))
                    with renames.enter_context(atomic_path(file.path, earlier)).open("wb") as stream:
                        stream.write(file.header)
                        write_data(stream, file.tensors, file.alignment, advance)
                        stream.flush()
                        os.fsync(stream.fileno())  # a full disk may show only now, and must stop all renames
                    before += sum(tensor.nbytes for tensor in file.tensors)
                if len(files) > 1:  # or a kill between two renames would mix in an earlier model's shards
                    files[0].path.unlink(missing_ok=True)
        except BaseException:
            for path in renamed:
                with suppress(OSError):
                    path.unlink()
            raise


def described(files: Sequence[OutputFile]) -> str:
    size, more = readable_size(sum(file.size for file in files)), len(files) - 1
    return f"{files[0].path}{f' and {more:,} more shard(s)' if more else ''}: {size}"


def _on_success(note: Callable[[Path], None], path: Path) -> Callable[..., None]:
    return lambda kind, *_: None if kind else note(path)


def _split_keys(number: int = 0, count: int = 0, tensors: int = 0) -> dict[str, Field]:
    return {
        SPLIT_NUMBER: Field(ValueType.UINT16, number),
        SPLIT_COUNT: Field(ValueType.UINT16, count),
        SPLIT_TENSORS: Field(ValueType.INT32, tensors),
    }


def _groups(
    tensors: Sequence[TensorSource], limit: int, first_header: int, later_header: int, alignment: int
) -> list[list[TensorSource]]:
    """In order. The first group is empty if the metadata leaves no room for a tensor that fits alone."""
    groups: list[list[TensorSource]] = [[]]
    header, data, bare = first_header, 0, len(pack_header(Path(), {}, []))
    for tensor in tensors:
        entry, size = len(pack_header(Path(), {}, [tensor])) - bare, aligned(tensor.nbytes, alignment)
        fits_here = aligned(header + entry, alignment) + data + size <= limit
        fits_alone = aligned(later_header + entry, alignment) + size <= limit
        if not fits_here and (groups[-1] or fits_alone):
            groups.append([])
            header, data = later_header, 0
        groups[-1].append(tensor)
        header, data = header + entry, data + size
    return groups
