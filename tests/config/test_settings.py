import os

import pytest

from preheat.config import load_settings
from preheat.config.settings import DEFAULT_MODEL
from preheat.errors import StartupError

EXAMPLE_FILE = """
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

TWO_MODELS = """
[models.a]
source = "x/a"

[models.b]
source = "weights"
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Returns a function that loads settings from only the given file text, flags and `PREHEAT_*` variables."""
    for name in list(os.environ):
        if name.startswith("PREHEAT_"):
            monkeypatch.delenv(name)

    def load_from(toml="", flags=None, encoding="utf-8", **variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"PREHEAT_{name}", value)
        (tmp_path / "preheat.toml").write_text(toml, encoding)
        return load_settings(flags or {}, str(tmp_path / "preheat.toml"))

    return load_from


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_however_it_was_saved(load, encoding):
    settings = load(EXAMPLE_FILE.replace("\n", "\r\n"), encoding=encoding, ADMIN_KEY="root", ACME_KEY="secret\n")
    acme = settings.tenants["acme"]
    assert [key.get_secret_value() for key in acme.keys] == ["secret", "literal"]
    assert (acme.cache_quota, acme.partition_by) == (4 << 30, ["prompt_cache_key"])
    assert (settings.device_cache, list(settings.served_models)) == (512 << 20, ["chat"])


def test_a_flag_beats_a_variable_which_beats_the_file(load):
    assert load("port = 1").port == 1
    assert load("port = 1", PORT="2").port == 2
    assert load("port = 1", {"port": "3"}, PORT="2").port == 3


def test_the_default_model_is_served_if_none_is_named(load):
    assert list(load().served_models) == [DEFAULT_MODEL]


def test_a_models_relative_source_is_beside_the_file(load, tmp_path):
    (tmp_path / "weights").mkdir()
    assert load(TWO_MODELS).served_models["b"].source == [str(tmp_path / "weights")]


def test_a_model_argument_names_a_table_of_the_file_or_a_source(load, tmp_path):
    (tmp_path / "weights").mkdir()
    served = load(TWO_MODELS, {"model": ("a", "y/c", f"{tmp_path}/weights/")}).served_models
    assert {name: model.source[0] for name, model in served.items()} == {
        "a": "x/a",
        "y/c": "y/c",
        "weights": f"{tmp_path}/weights/",
    }


def test_the_model_variable_takes_a_list_with_commas(load):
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
        ({"toml": "[models.a]\nsource = 'a'\ndefaults.enable_thinking = 'false'"}, "true or false, with no quotes"),
        ({"toml": "defer = ['a', '(b']"}, r"defer: '\(b' is not a valid pattern"),
        ({"toml": "[tenants.a]\nkeys = 'k'\ndefer = '(?!b)'"}, "tenants.a.defer: .*look-around"),
        ({"toml": "[models.a]\nsource = 'a'\n[models.a.defaults]\ntemprature = 1"}, "did you mean 'temperature'"),
        ({"toml": "[models.a]\nsource = 'a'\ndefaults.top_p = 2"}, "models.a.defaults.top_p: .* 1"),
        ({"toml": "[models.a]\nsource = 'a'\ndefaults.chat_template_kwargs.tools = 1"}, "tools, which is preheat's"),
        ({"flags": {"device": "gpuu"}}, "--device: 'gpuu' is not one of auto, cuda, gpu, cpu; did you mean gpu"),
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
def test_an_error_says_which_setting_is_wrong_and_why(load, arguments, message):
    with pytest.raises(StartupError, match=message):
        load(**arguments)


def test_an_error_never_shows_an_api_key(load):
    with pytest.raises(StartupError) as caught:
        load("[tenants.a]\nkeys = ['sécret-value']")
    assert "cret-value" not in str(caught.value)


def test_a_relative_cache_folder_is_beside_the_file(load, tmp_path):
    assert load("cache_dir = 'kv'").cache_dir == tmp_path / "kv"


def linked(service, port=8000, protocol="tcp"):
    """Returns what Kubernetes and Docker both set for a service's port, after the `PREHEAT_` that begins its name."""
    url, name = f"{protocol}://10.0.0.7:{port}", f"{service}PORT_{port}_{protocol.upper()}"
    parts = {f"{name}_PROTO": protocol, f"{name}_PORT": str(port), f"{name}_ADDR": "10.0.0.7"}
    return {f"{service}PORT": url, name: url} | parts


def kubernetes_service(service="", **options):
    names = {"SERVICE_HOST": "10.0.0.7", "SERVICE_PORT": "8000", "SERVICE_PORT_HTTP_API": "8000"}
    return linked(service, **options) | {service + name: value for name, value in names.items()}


@pytest.mark.parametrize(
    "variables",
    [
        {"PORT": "tcp://10.0.0.7:8000", "SERVICE_HOST": "10.0.0.7"},
        kubernetes_service() | {"PORT": "tcp://[fd00::7]:8000"},
        kubernetes_service(protocol="udp") | linked("", 9000, "sctp"),
        kubernetes_service("VALKEY_") | kubernetes_service("A_") | kubernetes_service("LLAMA_SERVER_"),
        linked("") | {"NAME": "/web/preheat", "ENV_PREHEAT_HOST": "0.0.0.0", "PORT_8000_TCP_PORT_END": "8010"},
        {"1_NAME": "/web/preheat_1", "1_ENV_MODEL": "x/a"},
    ],
)
def test_the_variables_of_a_kubernetes_service_or_a_docker_link_are_ignored(load, caplog, variables):
    settings = load("port = 9000", **variables)
    assert (settings.port, settings.host, caplog.text) == (9000, "127.0.0.1", "")


def test_beside_a_services_variables_a_setting_still_counts_and_a_typo_is_still_refused(load, caplog):
    assert load(**kubernetes_service() | {"PORT": "9001"}).port == 9001
    assert caplog.text == ""
    with pytest.raises(StartupError, match=r"PREHEAT_PORT: .*integer"):
        load(PORT="http://10.0.0.7:8000")
    with pytest.raises(StartupError, match="PREHEAT_PORTS; did you mean PREHEAT_PORT"):
        load(**kubernetes_service(), PORTS="9001")
