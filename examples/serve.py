"""Serves a scorer over HTTP, with its monitor's state as Prometheus metrics.

    pip install fastapi uvicorn prometheus_client
    python examples/serve.py photos.safetensors --model resnet18.a1_in1k --state monitor.safetensors

This is an example to copy. It has no authentication and no limit on a request's size, so it listens on localhost only.
Run one process, as each would have a monitor of its own.
"""

import argparse
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from io import BytesIO
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

import trajkern
from trajkern.data import UnreadableImageError, read_image
from trajkern.models import load_model

GAUGES = {
    "alarm": "1 if the stream has changed, until it is reset.",
    "evidence": "The test statistic as a share of its threshold.",
    "inputs": "The number of inputs that the monitor has seen, across restarts.",
    "since": "During an alarm, the estimated position of the first changed input.",
    "ood_share": "During an alarm, the estimated share of OOD inputs since the change.",
}


class MonitorCollector(Collector):
    """Reads the status once for each scrape, so that the gauges agree with each other."""

    def __init__(self, monitor: trajkern.Monitor) -> None:
        self.monitor = monitor

    def collect(self) -> Iterator[GaugeMetricFamily]:
        status = self.monitor.status
        for name, meaning in GAUGES.items():
            if (value := getattr(status, name)) is not None:
                yield GaugeMetricFamily(f"trajkern_monitor_{name}", meaning, float(value))


def create_app(scorer: trajkern.Scorer, state: Path) -> FastAPI:
    """Returns the service. Its monitor resumes from the file `state`, and is saved there at start and at shutdown."""
    preprocess = scorer.preprocess
    if preprocess is None:
        raise ValueError("the scorer's file has no preprocessing: save it with scorer.save(path, preprocess=transform)")
    monitor = trajkern.Monitor.load(state, scorer) if state.exists() else trajkern.Monitor(scorer)
    registry = CollectorRegistry()
    registry.register(MonitorCollector(monitor))
    scored = Counter("trajkern_scored", "Images scored by this process.", ["is_ood"], registry=registry)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        monitor.save(state)  # so that a path that cannot be written fails now
        yield
        monitor.save(state)

    app = FastAPI(title="trajkern", lifespan=lifespan)

    def judge(data: bytes) -> dict[str, Any]:
        out = scorer(preprocess(read_image(BytesIO(data)))[None])
        monitor.update(out)
        (record,) = out.to_records()
        scored.labels(str(record["is_ood"]).lower()).inc()
        return record

    @app.post("/score")
    async def score(request: Request) -> dict[str, Any]:
        """Scores the image file that is the request's body."""
        try:
            return await run_in_threadpool(judge, await request.body())
        except UnreadableImageError as error:
            raise HTTPException(
                400, "the body is not an image that can be read: send the file's bytes, and no form"
            ) from error

    @app.post("/reset")
    def reset() -> trajkern.MonitorStatus:
        return monitor.reset().status

    @app.get("/metrics")
    def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return app


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scorer", type=Path, help="a file that `trajkern fit` wrote")
    parser.add_argument("--model", required=True, help="the model that it was fitted on")
    parser.add_argument("--state", type=Path, required=True, help="the monitor's file")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    scorer = trajkern.Scorer.load(options.scorer, load_model(options.model).model)
    uvicorn.run(create_app(scorer, options.state), host="127.0.0.1", port=options.port)


if __name__ == "__main__":
    main()
