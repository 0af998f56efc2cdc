"""The HTTP interface of an exported model."""

import asyncio
import json
import socket
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Annotated, Any, NotRequired

import numpy as np
import prometheus_client as prometheus
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictInt, StrictStr, create_model, with_config
from starlette.exceptions import HTTPException
from typing_extensions import TypedDict

from dinrec.inputs.errors import UserError
from dinrec.serving.scorer import Scorer

LIMITS = {
    "body_bytes": 4 << 20,
    "history_length": 10_000,
    "candidates": 5_000,
    "bag_length": 1_000,
    "bag_ids": 500_000,
    "body_seconds": 10,
}


def _list_of(item: Any, limit: str) -> Any:
    return Annotated[list[item], Field(max_length=LIMITS[limit], fail_fast=True)]


_CLOSED = ConfigDict(extra="forbid", allow_inf_nan=False)
_Whole = Annotated[float, Field(strict=True, multiple_of=1, ge=-(2**53), le=2**53)]
_Id = StrictInt | _Whole | Annotated[StrictStr, Field(max_length=1024)] | StrictBool | None
_Number = Annotated[float, Field(strict=True)]
_KINDS: dict[str, Any] = {
    "id": _Id,
    "number": _Number | None,
    "time": StrictInt | _Number | Annotated[StrictStr, Field(max_length=64)] | None,
    "bag": _list_of(_Id, "bag_length") | None,
}


class Ranking(BaseModel):
    scores: list[float] = Field(description="Each candidate's click probability, in the request's order.")
    order: list[int] = Field(description="The candidates' indices, best first.")
    unseen: dict[str, int] = Field(description="How many of each feature's ids the model never saw.")
    unseen_candidates: dict[str, int] = Field(description="How many candidates have such an id, histories aside.")
    unknown_user: bool = Field(description="Whether a history was looked up for a user whom the log doesn't have.")


class Refusal(BaseModel):
    detail: str


def create_app(scorer: Scorer) -> FastAPI:
    # The interactive pages would load scripts from a CDN.
    app = FastAPI(title="dinrec", version=str(scorer.manifest.format), docs_url=None, redoc_url=None)
    registry = prometheus.CollectorRegistry()
    prometheus.ProcessCollector(registry=registry)
    seconds = prometheus.Histogram("dinrec_request_seconds", "Requests to /rank.", ["status"], registry=registry)
    scored = prometheus.Counter("dinrec_candidates", "Candidates scored.", registry=registry)
    unseen_ids = prometheus.Counter("dinrec_unseen_ids", "Ids that training never saw.", ["feature"], registry=registry)
    unknown_users = prometheus.Counter("dinrec_unknown_users", "Requests for an unknown user.", registry=registry)
    body_type = _body_type(scorer)

    @app.post("/rank", responses={status: {"model": Refusal} for status in (400, 408, 413, 422)})
    def rank(body: body_type) -> Ranking:  # type: ignore[valid-type]
        """Score candidates for one history. A feature goes in each candidate or, if all share it, in `context`."""
        history, candidates, context = (getattr(body, name) for name in ("history", "candidates", "context"))
        if len(candidates) * sum(len(bag) for bag in context.values() if isinstance(bag, list)) > LIMITS["bag_ids"]:
            raise UserError(f"context: its bags times the candidates are over the limit of {LIMITS['bag_ids']:,} ids")
        samples = scorer.featurizer.request(history, candidates, context)
        scores = scorer.probabilities(samples)
        unseen = scorer.encoding.unseen_once(samples)
        scored.inc(len(scores))
        for name, count in unseen.items():
            unseen_ids.labels(name).inc(count)
        unknown_user = history is None and scorer.featurizer.has_unknown_user(samples)
        unknown_users.inc(unknown_user)
        return Ranking(
            scores=scores.tolist(),
            order=np.argsort(-scores, kind="stable").tolist(),
            unseen=unseen,
            unseen_candidates=scorer.encoding.unseen_candidates(samples),
            unknown_user=unknown_user,
        )

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/schema")
    async def schema() -> dict[str, Any]:
        """The model, the columns that a request has, and its limits."""
        columns = {name: getattr(scorer.featurizer.columns, name) for name in ("required", "optional", "history")}
        model = scorer.manifest.model_dump(include={"format", "model", "step", "precision"})
        return model | scorer.featurizer.describe() | columns | {"limits": LIMITS}

    @app.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def metrics() -> Response:
        return Response(prometheus.generate_latest(registry), media_type=prometheus.CONTENT_TYPE_LATEST)

    @app.exception_handler(RequestValidationError)
    async def invalid(_: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        return _refusal(422, f"{'.'.join(map(str, first['loc'][1:] or first['loc']))}: {first['msg']}")

    @app.exception_handler(UserError)
    async def mistaken(_: Request, error: UserError) -> Response:
        return _refusal(422, str(error))

    app.add_middleware(_Guard, observe=lambda status, took: seconds.labels(status).observe(took))
    return app


def serve(scorer: Scorer, host: str, port: int) -> None:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise UserError(f"can't listen on {host}, port {port}: {error.strerror}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(f"Serving on http://{host}:{listener.getsockname()[1]}; /openapi.json describes it.", flush=True)
    uvicorn.Server(uvicorn.Config(create_app(scorer), log_level="warning")).run([listener])


class _Guard:
    """Refuses a body as soon as it is known to be too large or too slow, and times the requests to rank."""

    def __init__(self, app: Callable[..., Awaitable[None]], observe: Callable[[int, float], None]) -> None:
        self._app, self._observe = app, observe

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        began, size = time.perf_counter(), 0
        declared = int(dict(scope.get("headers", ())).get(b"content-length", 0))

        async def in_time() -> Any:
            try:
                return await asyncio.wait_for(receive(), began + LIMITS["body_seconds"] - time.perf_counter())
            except TimeoutError:
                detail = f"body: not received within {LIMITS['body_seconds']} seconds"
                raise HTTPException(408, detail, {"connection": "close"}) from None

        async def counted() -> Any:
            nonlocal size
            if declared <= LIMITS["body_bytes"]:
                size += len((message := await in_time()).get("body", b""))
                if size <= LIMITS["body_bytes"]:
                    return message
            raise HTTPException(413, f"body: over the limit of {LIMITS['body_bytes']:,} bytes")

        async def timed(message: Any) -> None:
            if message["type"] == "http.response.start" and scope["path"] == "/rank":
                self._observe(message["status"], time.perf_counter() - began)
            await send(message)

        await self._app(scope, counted, timed)


def _body_type(scorer: Scorer) -> type[BaseModel]:
    """Typed dicts, since they take any text as a key."""

    def typed(name: str, fields: Mapping[str, Any]) -> Any:
        return with_config(_CLOSED)(TypedDict(name, fields))  # type: ignore[operator]

    columns = scorer.featurizer.columns
    features = typed(
        "Features", {n: NotRequired[_KINDS[kind]] for n, kind in (columns.required | columns.optional).items()}
    )
    history = typed(
        "History", {name: _list_of(_KINDS[kind], "history_length") for name, kind in columns.history.items()}
    )
    return create_model(
        "Request",
        __config__=_CLOSED,
        history=(history, ... if columns.needs_history else None),
        candidates=(_list_of(features, "candidates"), Field(min_length=1)),
        context=(features, {}),
    )


def _refusal(status: int, detail: str) -> Response:
    """Escaped to ASCII, since the text may repeat a key that is not valid Unicode."""
    return Response(json.dumps({"detail": detail[:1000]}), status, media_type="application/json")
