import os

import pytest
import torch

os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ["TQDM_DISABLE"] = "1"
torch.set_num_threads(1)


@pytest.fixture
def make_store(tmp_path):
    import spillway

    def make(budget="1MiB", swap=True, **options):
        return spillway.Store(budget, [tmp_path] if swap else [], **options)

    return make


def pytest_terminal_summary(terminalreporter):
    for report in terminalreporter.stats.get("skipped", []):
        terminalreporter.write_line(f"SKIPPED: {report.nodeid}: {report.longrepr[2]}")
