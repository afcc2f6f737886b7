import pytest
from click.testing import CliRunner

from preheat.cli import main
from tests.support.pages import Bench, pages


def run_cache_command(*arguments, **env):
    """Runs `preheat cache` in this process, with these arguments and environment variables."""
    return CliRunner().invoke(main, ["cache", *map(str, arguments)], env=env)


@pytest.fixture
def folder(tmp_path):
    """Returns a cache folder with three snapshots of the tenant acme, one of shop, and a file that is no snapshot."""
    with Bench(64, disk=500, folder=tmp_path) as bench:
        bench.serve("acme", pages(40, 1))
        bench.serve("acme", pages(1, 1), salt="salt")
        bench.serve("shop", pages(2, 1))
    (tmp_path / "notes.txt").write_text("mine")
    return tmp_path


def listed_rows(result):
    """Returns the tenant, the files and the tokens from each row of the table that `ls` printed."""
    listed = []
    for line in result.output.splitlines()[1:]:
        tenant, _model, files, tokens, *_ = line.split()
        listed.append([tenant, files, tokens])
    return listed


def test_ls_adds_up_each_tenants_files_and_tokens_however_the_folder_is_named(folder):
    (folder / "preheat.toml").write_text('cache_dir = "."\nadmin_key = "env:NOT_SET"')
    results = [
        run_cache_command("ls", folder),
        run_cache_command("ls", "--cache-dir", folder),
        run_cache_command("ls", PREHEAT_CACHE_DIR=str(folder)),
        run_cache_command("ls", "--config", folder / "preheat.toml"),
    ]
    for result in results:
        assert listed_rows(result) == [["acme", "3", "656"], ["shop", "1", "32"]]


def test_verify_names_a_damaged_file_and_changes_nothing(folder):
    assert run_cache_command("verify", folder).exit_code == 0
    path = next(folder.rglob("*.snapshot"))
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    result = run_cache_command("verify", folder)
    assert result.exit_code == 1
    assert f"{path}: its body fails its checksum\n3 intact, 1 damaged" in result.output
    assert path.exists()


def test_purge_deletes_one_tenants_snapshots_or_all_and_no_other_file(folder):
    assert "deleted: 3" in run_cache_command("purge", folder, "--tenant", "acme").output
    assert listed_rows(run_cache_command("ls", folder)) == [["shop", "1", "32"]]
    assert "deleted: 1" in run_cache_command("purge", folder).output
    assert (folder / "notes.txt").exists()


def test_purge_refuses_a_folder_that_a_server_is_using(folder):
    with Bench(64, disk=500, folder=folder):
        assert "DELETE /cache" in run_cache_command("purge", folder).output
        assert len(listed_rows(run_cache_command("ls", folder))) == 2


def test_a_missing_folder_is_an_error(tmp_path):
    result = run_cache_command("ls", tmp_path / "absent")
    assert result.exit_code == 1
    assert "no folder" in result.output
