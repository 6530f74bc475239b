from pathlib import Path

import onnxruntime
from hypothesis import HealthCheck, settings

from opfuse.runtime import library

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
onnxruntime.set_default_logger_severity(4)


def pytest_addoption(parser):
    parser.addoption("--kernels", type=Path, help="test this build of the kernel library")


def pytest_configure(config):
    if path := config.getoption("--kernels"):
        find = library.find
        library.find = lambda name: path if name == "kernels" else find(name)
