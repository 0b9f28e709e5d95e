import pytest

from kronos_rt.io.samples import sample_bars


@pytest.fixture
def bars_file(tmp_path, monkeypatch):
    """The name of a CSV file of the demo's bars, in a new working folder."""
    monkeypatch.chdir(tmp_path)
    sample_bars().to_csv("bars.csv", index=False)
    return "bars.csv"
