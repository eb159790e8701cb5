"""The API's description. FastAPI describes the requests, and msgspec our answers."""

from importlib.metadata import version
from typing import Any

import msgspec
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi

_REF = "#/components/schemas/{name}"
_schemas: dict[str, Any] = {}
_PROBLEMS = {
    "4XX": "400: a wrong request. 401, 403: the token. 404: no such feed or row. 409: not now.",
    "503": "A server does not answer, or the console is at a limit: try again.",
}


class Problem(msgspec.Struct, frozen=True):
    error: str
    """The cause and, where there is one, the fix."""


def answering(kind: Any, media_type: str = "application/json") -> dict[int | str, dict[str, Any]]:
    """A route's `responses`."""
    (answer, problem), named = msgspec.json.schema_components([kind, Problem], ref_template=_REF)
    _schemas.update(named)
    responses: dict[int | str, dict[str, Any]] = {
        status: {"description": text, "content": {"application/json": {"schema": problem}}}
        for status, text in _PROBLEMS.items()
    }
    responses[200] = {"description": "The answer.", "content": {media_type: {"schema": answer}}}
    return responses


def describe(app: FastAPI) -> dict[str, Any]:
    document = get_openapi(
        title="Snapshot Streams",
        version=version("snapshot-streams"),
        description="Follow a page's `next` until it is null: one that has it may be empty.",
        routes=app.routes,
        servers=[{"url": "."}],
    )
    row, delta = {"type": ["object", "null"]}, _schemas["DeltaRecord"]
    delta["description"] = "A delta. Its rows keep the source's own spelling of each number."
    delta["properties"] |= {"before": row, "after": row, "erased": {"type": "boolean"}}
    _schemas["NetChange"]["properties"] |= {"before": row, "after": row}
    document["components"]["schemas"] |= _schemas
    document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{"token": []}]
    return document
