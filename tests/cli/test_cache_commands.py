import pytest
from click.testing import CliRunner

from preheat.cli import main
from tests.support.pages import Bench, pages


def run(*arguments, **env):
    return CliRunner().invoke(main, ["cache", *map(str, arguments)], env=env)


@pytest.fixture
def folder(tmp_path):
    with Bench(64, disk=500, folder=tmp_path) as bench:
        bench.serve("acme", pages(40, 1))
        bench.serve("acme", pages(1, 1), salt="salt")
        bench.serve("shop", pages(2, 1))
    (tmp_path / "notes.txt").write_text("mine")
    return tmp_path


def rows(result):
    return [[line.split()[at] for at in (0, 2, 3)] for line in result.output.splitlines()[1:]]


def test_ls_adds_up_each_tenants_files_and_tokens(folder):
    (folder / "preheat.toml").write_text('cache_dir = "."\nadmin_key = "env:NOT_SET"')
    ways = [run("ls", folder), run("ls", "--cache-dir", folder), run("ls", PREHEAT_CACHE_DIR=str(folder))]
    for result in [*ways, run("ls", "--config", folder / "preheat.toml")]:
        assert rows(result) == [["acme", "3", "656"], ["shop", "1", "32"]]


def test_verify_names_a_damaged_file_and_changes_nothing(folder):
    assert run("verify", folder).exit_code == 0
    path = next(folder.rglob("*.snapshot"))
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    result = run("verify", folder)
    assert result.exit_code == 1
    assert f"{path}: its body fails its checksum\n3 intact, 1 damaged" in result.output
    assert path.exists()


def test_purge_takes_a_tenant_or_all_and_nothing_else(folder):
    assert "deleted: 3" in run("purge", folder, "--tenant", "acme").output
    assert rows(run("ls", folder)) == [["shop", "1", "32"]]
    assert "deleted: 1" in run("purge", folder).output
    assert (folder / "notes.txt").exists()


def test_purge_leaves_a_running_server_to_its_own_route(folder):
    with Bench(64, disk=500, folder=folder):
        assert "DELETE /cache" in run("purge", folder).output
        assert len(rows(run("ls", folder))) == 2


def test_a_missing_folder_is_an_error(tmp_path):
    result = run("ls", tmp_path / "absent")
    assert (result.exit_code, "no folder" in result.output) == (1, True)
