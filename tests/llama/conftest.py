import functools
import os

import hosts
import pytest
import seeded

VERSIONS = "9222", "8646"

# Threads that spin are very slow on a busy machine.
os.environ["OMP_WAIT_POLICY"] = "passive"


def pytest_terminal_summary(terminalreporter):
    for report in terminalreporter.stats.get("skipped", []):
        terminalreporter.write_line(f"SKIPPED: {report.nodeid}: {report.longrepr[2]}")


@pytest.fixture(params=VERSIONS)
def each_host(request):
    return hosts.Host(request.param)


@pytest.fixture
def host():
    return hosts.Host(VERSIONS[0])


@pytest.fixture
def debian():
    if not (hosts.CACHE / "debian/run").exists():
        pytest.skip("Debian's llama.cpp could not be unpacked")
    return hosts.Host("debian")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Gives the path of a model by its name."""
    folder = tmp_path_factory.mktemp("models")
    shapes = seeded.SMALL | {
        # Over 256 MiB, with 32 KiB of KV cache for each token.
        "large": seeded.Model(
            "qwen3moe", 8, 256, 256, 8, 8, 128, experts=256, chosen=8, skew=0, context=8192
        ),
        "routed": seeded.Model("qwen3moe", 6, 256, 256, experts=64, chosen=4, skew=1.2),
    }

    @functools.cache
    def path_of(name):
        if name != "smollm2":
            return seeded.write_model(folder / f"{name}.gguf", shapes[name])
        if not hosts.SMOLLM2.exists():
            pytest.skip("SmolLM2 could not be fetched")
        return hosts.SMOLLM2

    return path_of


@pytest.fixture
def within_256_mib():
    with hosts.memory_limit(256 * hosts.MIB) as words:
        yield words or pytest.skip("no memory cgroup can be made here")
