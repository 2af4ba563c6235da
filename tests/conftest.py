import gc
import os

import pytest
from hypothesis import HealthCheck, settings
from support import Project, Server

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

NO_TELEMETRY = {
    "ANONYMIZED_TELEMETRY": "False",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def pytest_collection_finish():
    """The libraries that the tests import are many objects, which no collection need look at."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Every test runs in an empty folder, with no key and no endpoint in its environment."""
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.endswith(("_API_KEY", "_API_BASE", "_BASE_URL")) or name.startswith("OTEL_"):
            monkeypatch.delenv(name)
    for name in ("EVALPIPE_OUTPUTS", "COLUMNS", "MAKEFLAGS", "ARGS"):
        monkeypatch.delenv(name, raising=False)
    for name, value in NO_TELEMETRY.items():
        monkeypatch.setenv(name, value)
    return Project()


@pytest.fixture
def server():
    started = Server()
    yield started
    started.close()
