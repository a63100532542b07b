"""A state, which is a nested dict with `Rows` in it, as one `.npz` file."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
import re
import zipfile
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np

from rlparts.replay.atomic_file import replacing
from rlparts.replay.encoding import CHUNK_BYTES, Rows, decode, encode
from rlparts.validation import Array, ValidationError, describe, invalid

FORMAT = "rlparts checkpoint"
VERSION = 1

Path = str | os.PathLike[str]


def write(path: Path, state: dict[str, Any], allow_pickle: bool) -> None:
    with replacing(_check_path(path)) as file, zipfile.ZipFile(file, "w") as archive:
        writer = _Writer(archive, allow_pickle)
        content = json.dumps(writer.add("", state))
        writer.add_text("header", json.dumps({"format": FORMAT, "version": VERSION}))
        writer.add_text("state", content)


class _Writer:
    def __init__(self, archive: zipfile.ZipFile, allow_pickle: bool) -> None:
        self.archive, self.allow_pickle = archive, allow_pickle

    def add(self, name: str, value: Any) -> Any:
        """Write the `Rows` in `value` as members, and give the JSON for the rest."""
        if isinstance(value, Rows):
            members = (
                self._add_objects(name, value)
                if value.dtype.hasobject
                else [self._add_rows(name, value)]
            )
            return {"$rows": [value.dtype.name, list(value.shape), members]}
        if type(value) is dict and all(type(key) is str for key in value):
            pairs = [[key, self.add(f"{name}/{key}".lstrip("/"), v)] for key, v in value.items()]
            return {"$dict": pairs} if any(key[:1] == "$" for key in value) else dict(pairs)
        return encode(name, value, self.allow_pickle)

    def add_text(self, name: str, text: str) -> str:
        array = np.array(text.encode())
        return self._add_rows(name, Rows((), array.dtype, lambda: [array]))

    def _add_rows(self, name: str, rows: Rows) -> str:
        name = re.sub(r"[^\w./-]", "_", name.removeprefix("storage/"))[:200]
        while f"{name}.npy" in self.archive.NameToInfo:
            name += "_"
        with self.archive.open(f"{name}.npy", "w", force_zip64=True) as member:
            header = {"descr": rows.dtype.str, "fortran_order": False, "shape": rows.shape}
            np.lib.format.write_array_header_1_0(member, header)
            for chunk in rows.chunks():
                data = chunk.reshape(-1).view(np.uint8).data
                for start in range(0, len(data), CHUNK_BYTES):  # Checksummed while in cache.
                    member.write(data[start : start + CHUNK_BYTES])
        return name

    def _add_objects(self, name: str, rows: Rows) -> list[str]:
        members: list[str] = []
        texts, size = [], 0
        for chunk in rows.chunks():
            for item in chunk:
                texts.append(json.dumps(encode(name, item, self.allow_pickle)))
                size += len(texts[-1]) + 1
                if size > CHUNK_BYTES:
                    members.append(self.add_text(f"{name}/{len(members)}", f"[{','.join(texts)}]"))
                    texts, size = [], 0
        return [*members, self.add_text(f"{name}/{len(members)}", f"[{','.join(texts)}]")]


def _check_path(path: Any) -> str:
    if not isinstance(path, str | os.PathLike):
        raise invalid("path", "a file's path", describe(path))
    return os.path.realpath(path)


@contextlib.contextmanager
def read(path: Path, allow_pickle: bool) -> Iterator[dict[str, Any]]:
    """Give the state. Its `Rows` are read inside the block, where any fault is the file's."""
    with open(_check_path(path), "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                yield _Reader(archive, os.fstat(file.fileno()).st_size, allow_pickle).state()
        except (ValidationError, MemoryError):
            raise
        except Exception as error:  # Damage can surface as almost any error.
            got = f"a damaged, truncated or foreign file ({type(error).__name__}: {error})"
            raise invalid(os.fspath(path), f"a whole {FORMAT}", got) from error


class _Reader:
    def __init__(self, archive: zipfile.ZipFile, file_size: int, allow_pickle: bool) -> None:
        self.archive, self.file_size, self.allow_pickle = archive, file_size, allow_pickle

    def state(self) -> dict[str, Any]:
        header = self._json("header") if "header.npy" in self.archive.NameToInfo else {}
        if header.get("format") != FORMAT:
            raise ValueError(f"an archive, but not an {FORMAT}")
        check_version(header["version"])
        return dict(self._json("state"))

    def _json(self, name: str) -> Any:
        with self._open(name) as (member, _, _):
            return json.loads(member.read(), object_hook=self._decode)

    def _decode(self, pairs: dict[str, Any]) -> Any:
        if "$rows" not in pairs:
            return decode(pairs, self.allow_pickle)
        dtype, shape, members = pairs["$rows"]
        chunks: Callable[..., Iterator[Array]] = (
            self._objects if dtype == "object" else self._numbers
        )
        return Rows(tuple(shape), np.dtype(dtype), functools.partial(chunks, *members))

    def _objects(self, *names: str) -> Iterator[Array]:
        return (np.fromiter(self._json(name), object) for name in names)

    def _numbers(self, name: str) -> Iterator[Array]:
        with self._open(name) as (member, shape, dtype):
            step = Rows(shape, dtype, list).rows_per_chunk
            for start in range(0, shape[0], step):
                part = (min(step, shape[0] - start), *shape[1:])
                data = member.read(math.prod(part) * dtype.itemsize)
                yield np.frombuffer(data, dtype).reshape(part)

    @contextlib.contextmanager
    def _open(self, name: str) -> Iterator[tuple[IO[bytes], tuple[int, ...], np.dtype[Any]]]:
        """Open an array, at its data. Reading that to its end verifies the checksum."""
        info = self.archive.getinfo(f"{name}.npy")
        with self.archive.open(info) as member:
            np.lib.format.read_magic(member)
            shape, _, dtype = np.lib.format.read_array_header_1_0(member)
            size = member.tell() + math.prod(shape) * dtype.itemsize
            if not size == info.file_size <= self.file_size:
                raise ValueError(f"{name} claims a size of {size} bytes, which the file lacks")
            yield member, shape, dtype


def check_version(version: int) -> None:
    if version != VERSION:
        got = f"version {version}, from a newer rlparts"
        raise invalid("checkpoint", f"format version {VERSION}", got, "Upgrade rlparts.")


def check_settings(saved: dict[str, Any], own: dict[str, Any]) -> None:
    for name, value in own.items():
        if saved[name] > value if name == "capacity" else saved[name] != value:
            expected = f"{'at least ' * (name == 'capacity')}{saved[name]}, as in the checkpoint"
            raise invalid(name, expected, str(value), "Build the buffer with the same settings.")


def generator(state: dict[str, Any]) -> np.random.Generator:
    """The generator whose `bit_generator.state` this is."""
    kinds: dict[str, Any] = {k.__name__: k for k in np.random.BitGenerator.__subclasses__()}
    bits = kinds[state["bit_generator"]](0)
    bits.state = state
    return np.random.Generator(bits)
