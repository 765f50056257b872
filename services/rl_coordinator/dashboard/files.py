"""Serving the page and its files, under a policy that lets it load and run nothing else."""

import mimetypes
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from evomesh.infra.service.access import STATIC

_FOLDER = Path(__file__).parent / "static"
_CONTENT_SECURITY_POLICY = (
    "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types lit-html"
)
_HEADERS = {
    "Content-Security-Policy": _CONTENT_SECURITY_POLICY,
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # revalidated each time, so that an upgrade mixes no old file with new ones
}


class _FilesWithHeaders(StaticFiles):
    def file_response(self, *arguments: Any, **options: Any) -> Response:
        response = super().file_response(*arguments, **options)
        response.headers.update(_HEADERS)
        return response


def serve_files(api: FastAPI) -> None:
    mimetypes.add_type("text/javascript", ".js")  # some systems' tables say otherwise, and a module would not load

    @api.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    def page() -> Response:
        return FileResponse(_FOLDER / "index.html", headers=_HEADERS)

    api.mount(STATIC, _FilesWithHeaders(directory=_FOLDER))
