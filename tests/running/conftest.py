import pytest


@pytest.fixture(autouse=True)
def own_store(tmp_path, monkeypatch):
    monkeypatch.setenv("ADVLIB_CACHE", str(tmp_path / "store"))
    monkeypatch.setenv("ADVLIB_DATA", str(tmp_path / "data"))
    monkeypatch.chdir(tmp_path)
