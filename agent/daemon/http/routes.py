"""The routes. Those that only read are served everywhere; whatever acts, on the socket alone."""

import asyncio
import contextlib
import logging
import re
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import msgspec
from aiohttp.web_exceptions import HTTPException
from aiohttp.web_request import BaseRequest
from aiohttp.web_response import Response, StreamResponse
from msgspec import Struct

from agent.daemon import metrics
from agent.daemon.http import page
from agent.daemon.http.history import HistoryPages
from agent.daemon.parts import Parts
from agent.engine import on_demand
from agent.engine.configuration import versions
from agent.engine.context import Run
from agent.engine.results import Record
from agent.errors import UsageError
from agent.events.kinds import HoldsChanged, HookCalled, JobEnded, Progress
from agent.gates import verdicts
from agent.gates.gates import Answer
from agent.gates.operators import Action
from agent.state.entries import Query
from agent.tasks import Tasks
from agent.text import printable
from agent.tools.client import ASKED_AT
from checks.contract.judging import encode
from decoding import decode

T = TypeVar("T")
Handler = Callable[[BaseRequest], Awaitable[StreamResponse]]

log = logging.getLogger(__name__)

_JOB = re.compile(r"[\w.+-]{1,64}", re.ASCII)
_NODE = re.compile(r"\w[\w.-]{0,127}", re.ASCII)
_HEARTBEAT_SECONDS = 1.0
_ACTIONS = ("clear", "silence", "drill", "pause", "resume")


class CheckRequest(Struct, forbid_unknown_fields=True):
    names: list[str] = []


class SnapshotRequest(Struct, forbid_unknown_fields=True):
    note: str = ""
    ticket: bool = False


class Routes:
    def __init__(self, parts: Parts, tasks: Tasks) -> None:
        self._node, self._monitor, self._gates, self._reports = (
            parts.node,
            parts.monitor,
            parts.gates,
            parts.reports,
        )
        self._parts = parts
        self._operators, self._link, self._tasks = parts.operators, parts.link, tasks
        self._metrics = {
            kind: metrics.Metrics(
                parts.node,
                parts.monitor,
                parts.gates,
                parts.reports,
                parts.drains,
                open_metrics=kind == metrics.OPENMETRICS,
            )
            for kind in (metrics.TEXT, metrics.OPENMETRICS)
        }
        self._page = page.Page(parts.node, parts.gates, parts.reports, tasks)
        self._history_pages = HistoryPages(parts.node)
        self.reading: dict[str, Handler] = {
            "/": self._status_page,
            "/gate/": self._gate,
            "/metrics": self._scrape,
            "/v1/report": self._report,
            "/v1/history": self._history_page,
            "/healthz": self._healthz,
        }
        self.acting: dict[str, Handler] = {
            "/gate/": self._gate,
            "/v1/burnin": self._burn_in,
            "/v1/check": self._check,
            "/v1/collective": self._collective,
            "/v1/epilog": self._epilog,
            "/v1/history": self._history,
            "/v1/slurm/sync": self._sync,
            "/v1/snapshot": self._snapshot,
            **{f"/v1/{name}": self._act for name in _ACTIONS},
        }

    async def handle(self, request: BaseRequest, *, trusted: bool) -> StreamResponse:
        path = "/gate/" if request.path.startswith("/gate/") else request.path
        posting = trusted and request.method == "POST"
        handler = (self.acting if posting else self.reading).get(path)
        if not (handler and (posting or request.method in ("GET", "HEAD"))):
            if path not in self.reading and path not in self.acting:
                return line(f"no such route: {request.path}", 404)
            refusal = line("use GET; whatever acts is a POST on the agent's socket alone", 405)
            refusal.headers["Allow"] = "POST" if trusted and path not in self.reading else "GET, HEAD"
            return refusal
        try:
            return await handler(request)
        except UsageError as error:
            return line(str(error), 400)
        except HTTPException as error:
            return line(error.reason, error.status)
        except ConnectionError:
            return line("the client left", 400)
        except Exception as error:
            log.error("internal error in %s", path, exc_info=error)
            return line(f"internal error: {error!r}", 500)

    async def stream(
        self, request: BaseRequest, work: Coroutine[Any, Any, object], watch: set[str]
    ) -> StreamResponse:
        """Lines of JSON: progress and heartbeats, by which a client tells slow from frozen, then the end."""

        async def finish() -> dict[str, object]:
            try:
                return {"result": await work}
            except UsageError as error:
                return {"error": str(error)}

        pending: dict[tuple[str, str], Progress] = {}

        def note_progress(progress: Progress) -> None:
            if progress.check in watch:
                pending[progress.check, progress.subject] = progress

        task = None
        response = StreamResponse(headers={"Content-Type": "application/x-ndjson"})
        unsubscribe = self._node.events.subscribe(Progress, note_progress)
        try:
            await response.prepare(request)
            await response.write(encode({"checks": sorted(watch)}) + b"\n")
            if request.transport is None or request.transport.is_closing():
                return response  # the client gave up before we answered, and has reported a failure
            task = self._tasks.start(finish())  # it carries on if the client leaves
            while not (await asyncio.wait([task], timeout=0.2 if watch else _HEARTBEAT_SECONDS))[0]:
                update = encode({"progress": list(pending.values())})
                pending.clear()
                await response.write(update + b"\n")
            if not task.cancelled():
                failure = task.exception()
                await response.write(
                    encode({"error": f"internal error: {failure!r}"} if failure else task.result()) + b"\n"
                )
        except ConnectionError:
            pass
        finally:
            unsubscribe()
            if task is None:
                work.close()
        return response

    async def _gate(self, request: BaseRequest) -> StreamResponse:
        name, act = request.path.removeprefix("/gate/"), request.method == "POST"
        if name not in self._node.config.gates:
            return line(f"no gate named {name}; there are: {', '.join(self._node.config.gates)}", 404)
        job, accept = _job(request) if act else None, request.headers.get("Accept", "")
        if act and (node := _node_name(request)):
            self._node.events.publish(HookCalled(node))
        if act and "application/x-ndjson" in accept:
            return await self.stream(request, self._gate_json(name, job), set(self._node.config.checks))
        answer = await self._ask(name, act, job)
        status = 200 if answer.decision.admits else 503
        if "application/json" in accept:
            return json(self._reports.of_gate(answer), status)
        reason = answer.brief_reason if "brief" in request.query else answer.reason
        return line(f"DENY {reason}" if reason else "ADMIT", status)

    async def _ask(self, name: str, act: bool, job: str | None) -> Answer:
        answer = await self._gates.ask(name, act=act, job=job)
        if not answer.decision.admits:
            await self._parts.teller.settle(job)
        return answer

    async def _gate_json(self, name: str, job: str | None) -> dict[str, Any]:
        return self._reports.of_gate(await self._ask(name, True, job))

    async def _scrape(self, request: BaseRequest) -> Response:
        wanted = "application/openmetrics-text" in request.headers.get("Accept", "")
        kind = metrics.OPENMETRICS if wanted else metrics.TEXT
        return Response(body=self._metrics[kind].page(), headers={"Content-Type": kind})

    async def _report(self, request: BaseRequest) -> Response:
        decisions = {name: self._gates.peek(name) for name in self._node.config.gates}
        gates = {
            "gates": {name: "admit" if decision.admits else "deny" for name, decision in decisions.items()},
            "objections": {name: decision.objections for name, decision in decisions.items()},
            "slurm": self._reports.slurm(),
            "versions": versions(self._node.config),
        }
        return json(self._parts.in_full(self._reports.latest()) | gates)

    async def _history_page(self, request: BaseRequest) -> Response:
        return json(await self._history_pages.page(request.query))

    async def _status_page(self, request: BaseRequest) -> Response:
        return Response(body=await self._page.body(), headers=page.HEADERS)

    async def _healthz(self, request: BaseRequest) -> Response:
        return line("ok")

    async def _check(self, request: BaseRequest) -> StreamResponse:
        names = (await body(request, CheckRequest)).names
        specs, run = await on_demand.choose(self._node.config, names), Run(job=_job(request))

        async def work() -> object:
            report = await on_demand.check(self._node, self._monitor, specs, run, named=bool(names))
            return self._parts.in_full(report if names else self._reports.with_warnings(report))

        return await self.stream(request, work(), {spec.name for spec in specs})

    async def _burn_in(self, request: BaseRequest) -> Response:
        """A burn-in is at work or has ended, so what was seen before it no longer counts."""
        for key, (settings, record) in (await body(request, dict[str, tuple[Any, Record]])).items():
            self._monitor.adopt(key, settings, record, Run(id=record.result.run_id))
        self._monitor.void(self._node.config.checks)
        self._node.events.publish(HoldsChanged())
        return json({"result": "ok"})

    async def _collective(self, request: BaseRequest) -> StreamResponse:
        return await self.stream(
            request, verdicts.take(self._node, await body(request, verdicts.Handover)), set()
        )

    async def _epilog(self, request: BaseRequest) -> Response:
        if node := _node_name(request):
            self._node.events.publish(HookCalled(node))
        self._node.events.publish(JobEnded(_job(request)))
        return line("ok")

    async def _sync(self, request: BaseRequest) -> StreamResponse:
        return await self.stream(request, self._link.sync(_node_name(request)), set())

    async def _history(self, request: BaseRequest) -> StreamResponse:
        return await self.stream(request, self._node.store.history(await body(request, Query)), set())

    async def _snapshot(self, request: BaseRequest) -> StreamResponse:
        from agent.daemon.snapshot import snapshot

        asked = await body(request, SnapshotRequest)
        return await self.stream(request, snapshot(self._parts, asked.note, ticket=asked.ticket), set())

    async def _act(self, request: BaseRequest) -> StreamResponse:
        act = getattr(self._operators, request.path.rpartition("/")[2])
        action = await body(request, Action)
        with contextlib.suppress(ValueError):
            action = msgspec.structs.replace(action, asked_at=float(request.headers.get(ASKED_AT, "")))
        return await self.stream(request, act(action), set())


def line(text: str, status: int = 200) -> Response:
    return Response(text=printable(text) + "\n", status=status, headers={"X-Content-Type-Options": "nosniff"})


def json(value: object, status: int = 200) -> Response:
    return Response(body=encode(value) + b"\n", status=status, content_type="application/json")


async def body(request: BaseRequest, kind: type[T]) -> T:
    try:
        value: T = decode(await request.read() or b"{}", kind)
    except ValueError as error:
        raise UsageError(f"bad request body: {error}") from None
    return value


def _job(request: BaseRequest) -> str | None:
    job = request.query.get("job")
    if job and not _JOB.fullmatch(job):
        raise UsageError("job must be a Slurm job id")
    return job or None


def _node_name(request: BaseRequest) -> str:
    """A name that cannot be Slurm's is ignored, since the hook that gave it still needs its answer."""
    name = request.query.get("node", "")
    return name if _NODE.fullmatch(name) else ""
