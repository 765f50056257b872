"""The artifact store on S3. An object appears whole or not at all."""

import io
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from shutil import copyfileobj, rmtree
from tempfile import SpooledTemporaryFile, TemporaryDirectory
from typing import IO, Any

import boto3
from boto3.exceptions import Boto3Error
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from urllib3.exceptions import HTTPError

from evomesh.core.settings import Settings

_MAX_IN_MEMORY_BYTES = 8 * 2**20
_ABANDONED_SECONDS = 6 * 3600
_CONFIG = Config(
    connect_timeout=5,
    read_timeout=60,
    retries={"mode": "standard", "total_max_attempts": 2},
    # Many servers that speak S3 refuse the newer checksums.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
)


class Bucket:
    errors: tuple[type[Exception], ...] = (OSError, BotoCoreError, ClientError, Boto3Error, HTTPError)

    def __init__(self, url: str, settings: Settings) -> None:
        self._bucket, _, prefix = url.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix.strip('/')}/".lstrip("/")
        self._scratch = settings.home / "scratch"
        secrets = {"aws_secret_access_key": settings.s3_secret, "aws_session_token": settings.s3_session_token}
        given = {name: secret.get_secret_value() for name, secret in secrets.items() if secret}
        session = boto3.Session(aws_access_key_id=settings.s3_key_id, region_name=settings.s3_region, **given)
        self._s3 = session.client("s3", endpoint_url=settings.s3_endpoint, config=_CONFIG)

    def write(self, key: str, data: bytes) -> None:
        self._s3.put_object(Body=io.BytesIO(data), **self._location(key))

    def open(self, key: str) -> IO[bytes]:
        """A copy, so that no connection can break under its reader."""
        self._scratch.mkdir(parents=True, exist_ok=True)
        with ExitStack() as close_on_error:
            file: IO[bytes] = close_on_error.enter_context(
                SpooledTemporaryFile(_MAX_IN_MEMORY_BYTES, dir=str(self._scratch))
            )
            try:
                copyfileobj(self._s3.get_object(**self._location(key))["Body"], file)
            except self._s3.exceptions.NoSuchKey as error:
                raise FileNotFoundError(f"{key} is not in the artifact store") from error
            file.seek(0)
            close_on_error.pop_all()
        return file

    def exists(self, key: str) -> bool:
        found = self._s3.list_objects_v2(Bucket=self._bucket, Prefix=self._prefix + key, MaxKeys=1)
        return any(item["Key"] == self._prefix + key for item in found.get("Contents", ())) or bool(self.names(key))

    @contextmanager
    def writing(self, key: str) -> Iterator[Path]:
        with self._scratch_folder() as folder:
            yield folder
            for path in folder.iterdir():
                self._s3.upload_file(str(path), **self._location(f"{key}/{path.name}"))

    @contextmanager
    def reading(self, key: str, names: list[str]) -> Iterator[Path]:
        with self._scratch_folder() as folder:
            for name in names:
                self._s3.download_file(Filename=str(folder / name), **self._location(f"{key}/{name}"))
            yield folder

    def names(self, key: str) -> list[str]:
        found = []
        for page in self._pages(f"{key}/", Delimiter="/"):
            found += [item["Key"] for item in page.get("Contents", ())]
            found += [item["Prefix"] for item in page.get("CommonPrefixes", ())]
        return [name.removeprefix(f"{self._prefix}{key}/").rstrip("/") for name in found]

    def files(self) -> Iterator[tuple[str, int, float]]:
        for page in self._pages(""):
            for item in page.get("Contents", ()):
                yield item["Key"].removeprefix(self._prefix), item["Size"], item["LastModified"].timestamp()

    def delete(self, key: str) -> None:
        inside = [item["Key"] for page in self._pages(f"{key}/") for item in page.get("Contents", ())]
        for name in inside or [self._prefix + key]:
            self._s3.delete_object(Bucket=self._bucket, Key=name)

    def _location(self, key: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + key}

    def _pages(self, start: str, **options: str) -> Any:
        paginator = self._s3.get_paginator("list_objects_v2")
        return paginator.paginate(Bucket=self._bucket, Prefix=self._prefix + start, **options)

    @contextmanager
    def _scratch_folder(self) -> Iterator[Path]:
        # It is on disk, while the system's temporary folder may be in memory.
        self._scratch.mkdir(parents=True, exist_ok=True)
        for leftover in self._scratch.iterdir():  # from a killed process; others may be in use
            with suppress(OSError):
                if leftover.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                    rmtree(leftover)
        with TemporaryDirectory(dir=self._scratch) as folder:
            yield Path(folder)
