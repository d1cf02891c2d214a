"""An S3 server and a Ray cluster, both on loopback, started for the tests that ask for them."""

import importlib.util
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest

from tests.pipeline.toy import REPOSITORY, wait_for

HOST = "127.0.0.1"
RAY_NODES = """
import os, pathlib, signal
from ray.cluster_utils import Cluster

cluster = Cluster(enable_token_auth=True)
for name, resources in {"head": {}, "sdk": {"ai100_sdk": 1}}.items():
    os.environ["PIPELINE_CACHE"] = os.path.abspath(name)
    quiet = {"include_dashboard": False, "no_monitor": True, "include_log_monitor": False}
    cluster.add_node(num_cpus=1, resources=resources, **quiet)
pathlib.Path("address").write_text(cluster.address)
signal.pause()
"""


def missing(what):
    """CI sets the variable, so that nothing there is skipped unnoticed."""
    (pytest.fail if os.environ.get("PIPELINE_TESTS_REQUIRE_TOOLS") else pytest.skip)(f"needs {what}")


def program(name):
    found = shutil.which(name, path=f"{REPOSITORY / '.tools/bin'}{os.pathsep}{os.environ['PATH']}")
    return found or missing(f"the program {name}, which .ci/run installs into .tools from conda-forge")


def package(name):
    return importlib.import_module(name) if importlib.util.find_spec(name) else missing(f"the package {name}")


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


def s3_environment(port):
    return {
        "AWS_ENDPOINT_URL": f"http://{HOST}:{port}",
        "AWS_ACCESS_KEY_ID": "tests",
        "AWS_SECRET_ACCESS_KEY": "not-a-real-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


@contextmanager
def running(command, log, **options):
    with log.open("wb") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, stdin=subprocess.DEVNULL, **options)
    try:
        yield process
    finally:
        family = [] if process.poll() is not None else psutil.Process(process.pid).children(recursive=True)
        for member in (process, *family):
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


@contextmanager
def seaweedfs(folder):
    """Gives the server's process, and the environment that reaches it. It has one bucket: `cache`."""
    s3fs = package("s3fs")
    services = [
        f"{name}.port{grpc}" for name in ("master", "volume", "filer", "s3") for grpc in ("", ".grpc")
    ]
    ports = dict(zip(services, free_ports(len(services)), strict=True))
    environment = s3_environment(ports["s3.port"])
    command = [program("weed"), "server", "-s3", f"-dir={folder}", f"-ip={HOST}", "-master.telemetry=false"]
    command += [
        "-s3.port.iceberg=0",
        "-master.volumeSizeLimitMB=1024",
        "-volume.max=30",
        "-master.peers=none",
    ]
    command += [f"-{name}.localSocket={name}.sock" for name in ("filer", "s3")]
    command += [f"-{name}={port}" for name, port in ports.items()]

    def takes_writes():
        assert server.poll() is None, (folder / "log").read_text()
        files = s3fs.S3FileSystem(skip_instance_cache=True, config_kwargs={"retries": {"max_attempts": 0}})
        with suppress(OSError):
            socket.create_connection((HOST, ports["s3.port"])).close()
            files.makedirs("cache", exist_ok=True)
            files.pipe("cache/ready", b"yes")
            return True

    with running(command, folder / "log", cwd=folder, env=os.environ | environment) as server:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in environment.items():
                patch.setenv(name, value)
            wait_for(takes_writes)
        yield server, environment


@contextmanager
def ray_cluster(folder, environment):
    """Two nodes, whose caches are `head` and `sdk` in the folder. Gives the environment that reaches them."""
    package("ray")
    access = {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(16),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",  # or a head reports that its reports are off
    }
    # Without this file a head asks the cloud providers' metadata services where it is.
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    settings = {**os.environ, **environment, **access, "HOME": str(folder), "PYTHONPATH": str(REPOSITORY)}
    log, address = folder / "ray.log", folder / "address"
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short,  # a socket's path has 107 bytes
        running(
            [sys.executable, "-c", RAY_NODES], log, cwd=folder, env=settings | {"RAY_TMPDIR": short}
        ) as nodes,
    ):
        wait_for(lambda: (address.exists() and address.read_text()) or nodes.poll() is not None)
        assert nodes.poll() is None, log.read_text()
        yield {**access, "RAY_ADDRESS": address.read_text(), "RAY_TMPDIR": short}
