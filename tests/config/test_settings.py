import os

import pytest

from preheat.config import load_settings
from preheat.config.settings import DEFAULT_MODEL
from preheat.errors import StartupError
from preheat.utils.units import parse_duration, parse_size

EXAMPLE = """
admin_key = "env:PREHEAT_ADMIN_KEY"
port = 9000
device-cache = "512MiB"

[models.chat]
source = "HuggingFaceTB/SmolLM2-360M-Instruct"

[tenants.acme]
keys = ["env:PREHEAT_ACME_KEY", "literal"]
cache_quota = "4GiB"
partition_by = ["prompt_cache_key"]
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("PREHEAT_")]:
        monkeypatch.delenv(name)

    def load(toml="", flags=None, encoding="utf-8", **variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"PREHEAT_{name}", value)
        (tmp_path / "preheat.toml").write_text(toml, encoding)
        return load_settings(flags or {}, str(tmp_path / "preheat.toml"))

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_however_it_was_saved(load, encoding):
    settings = load(EXAMPLE.replace("\n", "\r\n"), encoding=encoding, ADMIN_KEY="root", ACME_KEY="secret\n")
    acme = settings.tenants["acme"]
    assert [key.get_secret_value() for key in acme.keys] == ["secret", "literal"]
    assert (acme.cache_quota, acme.partition_by) == (4 << 30, ["prompt_cache_key"])
    assert (settings.device_cache, list(settings.served_models)) == (512 << 20, ["chat"])


def test_a_flag_beats_a_variable_which_beats_the_file(load):
    assert load("port = 1").port == 1
    assert load("port = 1", PORT="2").port == 2
    assert load("port = 1", {"port": "3"}, PORT="2").port == 3


def test_models_come_from_arguments_the_file_or_the_default(load, tmp_path):
    two = '[models.a]\nsource = "x/a"\n[models.b]\nsource = "weights"'
    (tmp_path / "weights").mkdir()
    assert list(load().served_models) == [DEFAULT_MODEL]
    assert load(two).served_models["b"].source == [str(tmp_path / "weights")]
    picked = load(two, {"model": ("a", "y/c", f"{tmp_path}/weights/")}).served_models
    assert {name: model.source[0] for name, model in picked.items()} == {
        "a": "x/a",
        "y/c": "y/c",
        "weights": f"{tmp_path}/weights/",
    }
    assert list(load(MODEL="x/a, x/b").served_models) == ["x/a", "x/b"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"toml": "devise_cache = '1g'"}, "unknown key 'devise_cache'; did you mean 'device_cache'"),
        ({"toml": "[tenants.a]\nkey = 'k'"}, "tenants.a: unknown key 'key'; did you mean 'keys'"),
        ({"toml": "[tenants.a]\nkeys = 'k'\nport = 1"}, "'port' belongs at the top"),
        ({"toml": "[tenants.a]\nkeys = []"}, "tenants.a.keys"),
        ({"toml": "[tenants.a]\nkeys = 'k'\npartition_by = 'users'"}, "did you mean user"),
        ({"toml": "[tenants.a]\nkeys = 'env:NO_SUCH_KEY'"}, "NO_SUCH_KEY is not set"),
        ({"toml": "[tenants.a]\nkeys = 'k'\n[tenants.b]\nkeys = 'k'"}, "tenants.a and tenants.b have the same key"),
        ({"toml": "admin_key = 'k'\n[tenants.b]\nkeys = 'k'"}, "admin_key and tenants.b have the same key"),
        ({"toml": "device_cache = 4GiB"}, "not valid TOML.*line 1|end of document"),
        ({"toml": "models = 3"}, "models"),
        ({"flags": {"device": "gpuu"}}, "--device: 'gpuu' is not one of auto, gpu, cpu; did you mean gpu"),
        ({"flags": {"device_cache": "lots"}}, "--device-cache: 'lots' is not a size"),
        ({"flags": {"shared_cache": "localhost:6379"}}, "--shared-cache: write it like valkey://"),
        ({"flags": {"shared_cache": "valkey://host:port"}}, "--shared-cache: write it like valkey://"),
        ({"flags": {"cors_origins": "example.com"}}, "--cors-origins: 'example.com' is not an origin"),
        ({"toml": "[tenants.b]\nkeys = 'file:/no/such'"}, "tenants.b.keys: cannot read /no/such"),
        ({"toml": "[models.chat]\nsource = 'a'\n[tenants.b]\nkeys = 'k'\nmodels = 'chta'"}, "did you mean 'chat'"),
        ({"flags": {"cache_max_age": "soon"}}, "--cache-max-age: 'soon' is not a duration"),
        ({"PORT": "70000"}, "PREHEAT_PORT: .*65535"),
        ({"DEVICE_CASHE": "1g"}, "PREHEAT_DEVICE_CASHE; did you mean PREHEAT_DEVICE_CACHE"),
    ],
)
def test_a_mistake_is_named(load, arguments, message):
    with pytest.raises(StartupError, match=message):
        load(**arguments)


def test_an_error_never_shows_a_key(load):
    with pytest.raises(StartupError) as caught:
        load("[tenants.a]\nkeys = ['sécret-value']")
    assert "cret-value" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "size"),
    [("512MiB", 512 << 20), ("4GB", 4 * 10**9), ("4g", 4 << 30), (" 1.5 gib", 3 << 29), ("2Gi", 2 << 30), ("0", 0)],
)
def test_sizes_read_as_people_write_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "-1g", "1,5g", "4 gigs", "1.5", "g", "1e9"])
def test_a_doubtful_size_is_refused(text):
    with pytest.raises(ValueError, match="not a size"):
        parse_size(text)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 90), ("0.5s", 0.5), ("1h30m", 5400), ("7 Days", 604800), ("2 min", 120), ("1w", 604800)],
)
def test_durations_read_as_people_write_them(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "-1d", "1 month", "1h30", "5us", "1,5h", "inf"])
def test_a_doubtful_duration_is_refused(text):
    with pytest.raises(ValueError, match="not a duration"):
        parse_duration(text)


def test_a_relative_cache_folder_is_beside_the_file(load, tmp_path):
    assert load("cache_dir = 'kv'").cache_dir == tmp_path / "kv"
