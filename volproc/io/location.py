"""A place in storage: a local path, or an S3 or HTTP URL."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec
import tensorstore as ts

from volproc.errors import VolprocError
from volproc.io.fingerprint import digest, digest_files, to_json

_SCHEMES = ("s3", "http", "https")


@cache
def storage_context(durable: bool = True) -> ts.Context:
    """tensorstore would otherwise start a thread for every core of a shared node."""
    threads = int(os.environ.get("VOLPROC_IO_THREADS", 0)) or usable_cores()
    return ts.Context(
        {
            "data_copy_concurrency": {"limit": threads},
            "file_io_concurrency": {"limit": max(4, threads)},
            "file_io_sync": durable and os.environ.get("VOLPROC_FSYNC") != "0",
            "file_io_locking": {"mode": os.environ.get("VOLPROC_FILE_LOCKING", "os")},
            "s3_request_retries": {"max_retries": 5, "max_delay": "8s"},
            "http_request_retries": {"max_retries": 3, "max_delay": "4s"},
        }
    )


def usable_cores() -> int:
    """The cores that this process may use, which in a batch job is fewer than the node has."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@contextmanager
def storage_errors(action: str, where: object) -> Iterator[None]:
    """Turn tensorstore's errors, which end in pages of source locations, into one line."""
    try:
        yield
    except (ValueError, OSError, RuntimeError) as error:
        cause = str(error).split(" [source locations")[0].split(" [tensorstore_spec")[0]
        raise StorageError(f"Cannot {action} {where}: {cause}") from error


class StorageError(VolprocError):
    """A read or a write failed. It may succeed when tried again."""


@dataclass(frozen=True)
class Location:
    """A file or a folder. Writes are atomic and, by default, durable when they return."""

    url: str
    """An absolute path or a URL, with no slash at the end."""

    @classmethod
    def of(cls, place: str | os.PathLike[str] | Location) -> Location:
        if isinstance(place, Location):
            return place
        text = os.fspath(place)
        if "://" not in text:
            return cls(Path(text).expanduser().resolve().as_posix())
        if text.startswith("file://"):
            return cls.of(text.removeprefix("file://"))
        if urlsplit(text).scheme not in _SCHEMES:
            raise VolprocError(f"Cannot open {text}: only s3://, http:// and https:// URLs work.")
        return cls(text.rstrip("/"))

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str | int) -> Location:
        return Location(f"{self.url}/{name}") if name != "" else self

    @property
    def path(self) -> Path | None:
        """The local path, if it is one."""
        return None if "://" in self.url else Path(self.url)

    @property
    def is_http(self) -> bool:
        """Then it can be neither written nor listed."""
        return self.url.startswith("http")

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def parent(self) -> Location:
        return Location(self.url.rpartition("/")[0])

    def relative_to(self, folder: Location) -> str:
        return "" if self == folder else self.url.removeprefix(f"{folder.url}/")

    def is_within(self, folder: Location) -> bool:
        """A folder is within itself."""
        return f"{self.url}/".startswith(f"{folder.url}/")

    def spec(self) -> dict[str, Any]:
        """tensorstore's description of this place as a folder."""
        if self.path:
            return {"driver": "file", "path": f"{self.url}/"}
        parts = urlsplit(self.url)
        folder = f"{parts.path}/"
        if parts.scheme != "s3":
            return {"driver": "http", "base_url": f"{parts.scheme}://{parts.netloc}{folder}"}
        spec: dict[str, Any] = {"driver": "s3", "bucket": parts.netloc, "path": folder.lstrip("/")}
        environ = os.environ
        if endpoint := environ.get("AWS_ENDPOINT_URL_S3") or environ.get("AWS_ENDPOINT_URL"):
            spec["endpoint"] = endpoint.rstrip("/")
        if region := environ.get("AWS_REGION") or environ.get("AWS_DEFAULT_REGION"):
            spec["aws_region"] = region
        if "AWS_ACCESS_KEY_ID" in environ:
            spec["aws_credentials"] = {"type": "environment"}
        return spec

    def folder(self, durable: bool = True) -> ts.KvStore:
        return ts.KvStore.open(self.spec(), context=storage_context(durable)).result()

    def read(self) -> bytes | None:
        """The file's bytes, or None if there is no such file."""
        with storage_errors("read", self):
            if self.path:
                try:
                    return self.path.read_bytes()
                except (FileNotFoundError, NotADirectoryError):
                    return None
            found = self.parent.folder().read(self.name).result()
            return found.value if found.state == "value" else None

    def serves_ranges(self) -> bool:
        """Whether parts of files can be read from this Zarr 3 node."""
        if not self.is_http:
            return True
        try:
            self.folder().read("zarr.json", byte_range=slice(1, 2)).result()
        except ValueError as error:
            if "ignored by server" not in str(error):
                raise
            return False
        return True

    def read_json(self) -> Any:
        data = self.read()
        try:
            # Not msgspec: stores that Python programs wrote may hold NaN, which it refuses.
            return None if data is None else json.loads(data)
        except (ValueError, RecursionError) as error:
            raise VolprocError(f"Cannot read {self}: it is damaged ({error}).") from error

    def write(self, data: bytes, *, durable: bool = True) -> None:
        self.parent.write_files({self.name: data}, durable=durable)

    def write_json(self, value: object, *, durable: bool = True) -> None:
        self.write(msgspec.json.format(to_json(value)), durable=durable)

    def write_files(self, files: Mapping[str, bytes], *, durable: bool = True) -> None:
        """Write several files under this folder at once."""
        with storage_errors("write to", self):
            folder = self.folder(durable)
            for write in [folder.write(key, data) for key, data in files.items()]:
                write.result()

    def swap(self, expected: bytes | None, data: bytes | None) -> bool:
        """Write the file only if it still holds `expected`. None stands for no file."""
        with storage_errors("write", self):
            folder = self.parent.folder()
            found = folder.read(self.name).result()
            if (found.value if found.state == "value" else None) != expected:
                return False
            stamp = folder.write(self.name, data, if_equal=found.stamp.generation).result()
            return bool(stamp.generation)

    def delete(self) -> None:
        with storage_errors("delete", self):
            self.parent.folder().write(self.name, None).result()

    def delete_folder(self) -> None:
        with storage_errors("delete", self):
            if not self.path:
                self.folder().delete_range(ts.KvStore.KeyRange()).result()
            elif self.path.exists():
                shutil.rmtree(self.path)

    def keys(self) -> list[str]:
        """The sorted paths of all files under this folder. HTTP cannot be listed."""
        with storage_errors("list", self):
            return sorted(key.decode() for key in self.folder().list().result())

    def fingerprint(self) -> str:
        """Changes when a file under this folder does, as far as the storage can tell."""
        if self.is_http:
            return digest(self.url)
        keys = self.keys()
        if self.path:
            return digest(keys, digest_files(self.path / key for key in keys))
        with storage_errors("read", self):
            folder = self.folder()
            # An empty range fetches the object's ETag without its content.
            heads = [folder.read(key, byte_range=slice(0, 0)) for key in keys]
            return digest(keys, [head.result().stamp.generation for head in heads])


Place = str | os.PathLike | Location
