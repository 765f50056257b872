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

_IN_MEMORY, _ABANDONED_SECONDS = 8 * 2**20, 6 * 3600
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
        self._prefix, self._scratch = f"{prefix.strip('/')}/".lstrip("/"), settings.home / "scratch"
        secrets = {"aws_secret_access_key": settings.s3_secret, "aws_session_token": settings.s3_session_token}
        given = {name: secret.get_secret_value() for name, secret in secrets.items() if secret}
        session = boto3.Session(aws_access_key_id=settings.s3_key_id, region_name=settings.s3_region, **given)
        self._s3 = session.client("s3", endpoint_url=settings.s3_endpoint, config=_CONFIG)

    def write(self, key: str, data: bytes) -> None:
        self._s3.put_object(Body=io.BytesIO(data), **self._at(key))

    def open(self, key: str) -> IO[bytes]:
        """A copy, so that no connection can break under its reader."""
        self._scratch.mkdir(parents=True, exist_ok=True)
        with ExitStack() as unless_whole:
            file: IO[bytes] = unless_whole.enter_context(SpooledTemporaryFile(_IN_MEMORY, dir=str(self._scratch)))
            try:
                copyfileobj(self._s3.get_object(**self._at(key))["Body"], file)
            except self._s3.exceptions.NoSuchKey as error:
                raise FileNotFoundError(f"{key} is not in the artifact store") from error
            file.seek(0)
            unless_whole.pop_all()
        return file

    def exists(self, key: str) -> bool:
        found = self._s3.list_objects_v2(Bucket=self._bucket, Prefix=self._prefix + key, MaxKeys=1)
        return any(one["Key"] == self._prefix + key for one in found.get("Contents", ())) or bool(self.names(key))

    @contextmanager
    def writing(self, key: str) -> Iterator[Path]:
        with self._folder() as folder:
            yield folder
            for path in folder.iterdir():
                self._s3.upload_file(str(path), **self._at(f"{key}/{path.name}"))

    @contextmanager
    def reading(self, key: str, names: list[str]) -> Iterator[Path]:
        with self._folder() as folder:
            for name in names:
                self._s3.download_file(Filename=str(folder / name), **self._at(f"{key}/{name}"))
            yield folder

    def names(self, key: str) -> list[str]:
        found = []
        for page in self._pages(f"{key}/", Delimiter="/"):
            found += [one["Key"] for one in page.get("Contents", ())]
            found += [one["Prefix"] for one in page.get("CommonPrefixes", ())]
        return [name.removeprefix(f"{self._prefix}{key}/").rstrip("/") for name in found]

    def files(self) -> Iterator[tuple[str, int, float]]:
        for one in (one for page in self._pages("") for one in page.get("Contents", ())):
            yield one["Key"].removeprefix(self._prefix), one["Size"], one["LastModified"].timestamp()

    def delete(self, key: str) -> None:
        inside = [one["Key"] for page in self._pages(f"{key}/") for one in page.get("Contents", ())]
        for name in inside or [self._prefix + key]:
            self._s3.delete_object(Bucket=self._bucket, Key=name)

    def _at(self, key: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + key}

    def _pages(self, start: str, **options: str) -> Any:
        paginator = self._s3.get_paginator("list_objects_v2")
        return paginator.paginate(Bucket=self._bucket, Prefix=self._prefix + start, **options)

    @contextmanager
    def _folder(self) -> Iterator[Path]:
        self._scratch.mkdir(parents=True, exist_ok=True)  # on disk, which the system's folder for these may not be
        for left in self._scratch.iterdir():  # by a process that was killed; others may be at work here too
            with suppress(OSError):
                if left.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                    rmtree(left)
        with TemporaryDirectory(dir=self._scratch) as folder:
            yield Path(folder)
