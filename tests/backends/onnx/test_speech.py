"""Speech models through the openai SDK: Optimum's exports of tiny random ones, and real ones from the hub."""

import io
import json
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np
import openai
import pytest
from openai.types.audio import Transcription, TranscriptionStreamEvent

from preheat.backends.onnx.audio import read_audio, windows
from preheat.backends.onnx.files import find_export
from preheat.cache.snapshot import snapshot_generated
from preheat.cache.snapshot.folder import inspect
from preheat.errors import InvalidRequest, StartupError
from tests.support.chat import fresh_key, payloads, post, refusal, sdk, strictly
from tests.support.models import EXPORTS
from tests.support.needs import missing
from tests.support.server import Server, wait_until
from tests.support.stores import Valkey

SPEECH = (EXPORTS / "speech.flac").read_bytes()
SAMPLES = read_audio(SPEECH, 16000)
WHISPER, MOONSHINE = "Xenova/whisper-tiny", "onnx-community/moonshine-tiny-ONNX"
ROUTE = "/v1/audio/transcriptions"


def encoded(samples, container="flac", codec="flac", rate=16000, layout="mono"):
    frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
    frame.sample_rate, frame.pts, frame.time_base = 16000, 0, Fraction(1, 16000)
    with av.open(data := io.BytesIO(), "w", container) as file:
        stream = file.add_stream(codec, rate=rate, layout=layout)
        file.mux([*stream.encode(frame), *stream.encode()])
    return data.getvalue()


def transcribe(server, model, key="key", file=SPEECH, **fields):
    """The text, and the tier that spared the encoder."""
    raw = sdk(server, key).audio.transcriptions.with_raw_response.create(model=model, file=("audio", file), **fields)
    return strictly(Transcription, json.loads(raw.content)).text, raw.headers["x-preheat-cache-tier"]


def runs(server, model):
    return server.stats()["models"][model]["encoder_runs"]


def check_cases(server, model, cases):
    """The encoder runs once for all of one tenant's languages and prompts, and again for another's."""
    key, before = fresh_key(), runs(server, model)
    for at, case in enumerate(cases * 2):
        assert transcribe(server, model, key, **case["asked"]) == (case["text"], "ram" if at else "none")
    assert runs(server, model) == before + 1
    assert transcribe(server, model, fresh_key(), **cases[-1]["asked"]) == (cases[-1]["text"], "none")
    assert runs(server, model) == before + 2


@pytest.fixture(scope="module")
def server():
    with Server(EXPORTS / "whisper", EXPORTS / "moonshine", "--max-body", "4MiB") as server:
        yield server


@pytest.fixture(scope="module")
def real():
    try:
        for source in (WHISPER, MOONSHINE):
            find_export(source)
    except StartupError as error:
        missing(f"{source}: {error}")
    with Server(WHISPER, MOONSHINE) as server:
        yield server


@pytest.mark.parametrize("model", ["whisper", "moonshine"])
def test_tiny_exports_give_transformers_text_cold_and_warm(server, model):
    check_cases(server, model, json.loads((EXPORTS / model / "cases.json").read_text()))


def test_so_does_whisper_tiny(real):
    check_cases(real, WHISPER, json.loads((EXPORTS / "whisper-tiny.json").read_text()))


def test_moonshine_tiny_hears_the_words_in_each_window_of_a_long_recording(real):
    pause = np.zeros(24 * 16000, np.float32)
    file = encoded(np.concatenate([SAMPLES, pause, SAMPLES]))
    cold, warm = (transcribe(real, MOONSHINE, file=file) for _ in range(2))
    assert (cold[0].count("going home"), warm) == (2, (cold[0], "ram"))


def test_requests_that_come_together_run_the_encoder_once(server):
    key, before = fresh_key(), runs(server, "whisper")
    with ThreadPoolExecutor(4) as threads:
        assert len({text for text, _ in threads.map(lambda _: transcribe(server, "whisper", key), range(4))}) == 1
    assert runs(server, "whisper") == before + 1
    transcribe(server, "whisper", key, encoded(SAMPLES[1:]))
    assert runs(server, "whisper") == before + 2


def test_cross_attention_goes_through_the_disk_and_the_shared_tier_and_is_purged(tmp_path, valkey_server):
    model, answers = EXPORTS / "moonshine", []
    with Valkey(valkey_server) as store:
        shared = ["--shared-cache", store.url, "--shared-timeout", "5s"]
        for flags in ([*shared, "--cache-dir", tmp_path], ["--cache-dir", tmp_path], shared):
            with Server(model, *flags) as server:
                answers.append(transcribe(server, "any"))
                server.http.delete("/cache") if flags is shared else None
                answers += [transcribe(server, "any")] if flags is shared else []
    assert answers == [(answers[0][0], tier) for tier in ("none", "disk", "shared", "none")]
    [path] = tmp_path.glob("*/*.snapshot")
    assert (
        snapshot_generated.KvCacheEntry.GetRootAs(path.read_bytes()[inspect(path)[0].size :]).Layers(0).TypeTag() == 2
    )


def test_plain_text_a_stream_and_a_regional_language(server):
    create, fields = sdk(server).audio.transcriptions.create, {"model": "whisper", "file": ("a.flac", SPEECH)}
    expected = create(language="de", **fields).text
    assert create(response_format="text", language="de-AT", **fields) == f"{expected}\n"
    response = server.http.post(
        ROUTE, files={"file": SPEECH}, data={"model": "whisper", "language": "de", "stream": "true"}
    )
    delta, done = (strictly(TranscriptionStreamEvent, own) for own in payloads(response.text.split("\n"))[:-1])
    assert delta.delta == done.text == expected


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"file": ("a.mp3", b"not audio")}, "file"),
        ({"file": ("a.wav", b"")}, "file"),
        ({"language": "xx"}, "language"),
        ({"response_format": "srt"}, "response_format"),
        ({"temperature": 9}, "temperature"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field_is_refused_by_name(server, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        sdk(server).audio.transcriptions.create(**{"model": "whisper", "file": ("a.flac", SPEECH)} | fields)
    assert caught.value.param == param


def test_so_is_a_body_that_is_no_upload(server):
    assert "-F file=@" in refusal(server.http.post(ROUTE, json={"model": "whisper"}))["message"]
    assert (
        "-F file=@"
        in refusal(server.http.post(ROUTE, files={"file": (None, "a"), "model": (None, "whisper")}))["message"]
    )
    refusal(server.http.post(ROUTE, content=b"junk", headers={"Content-Type": "multipart/form-data; boundary=a"}))
    refusal(server.http.post(ROUTE, files={"file": bytes(5 << 20)}), 413)
    assert ROUTE in refusal(post(server, model="whisper"), 404)["message"]


@pytest.mark.parametrize(
    "kind",
    [
        ("wav", "pcm_s24le", 44100, "stereo"),
        ("wav", "pcm_mulaw", 8000, "mono"),
        ("mp3", "libmp3lame", 22050, "mono"),
        ("ogg", "libopus", 48000, "stereo"),
        ("webm", "libopus", 48000, "mono"),
        ("mp4", "aac", 44100, "stereo"),
    ],
    ids=str,
)
def test_common_formats_and_rates_give_the_same_sound(kind):
    heard = read_audio(encoded(SAMPLES, *kind), 16000)[: len(SAMPLES) - 200]
    assert np.corrcoef(heard, SAMPLES[: len(heard)])[0, 1] > 0.9
    assert len(heard) == len(SAMPLES) - 200


def test_a_playlist_opens_no_file_and_length_has_limits(tmp_path):
    (tmp_path / "secret.flac").write_bytes(SPEECH)
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:9,\n{tmp_path}/secret.flac\n#EXT-X-ENDLIST\n".encode()
    silence = encoded(np.zeros(31 * 60 * 16000, np.float32))
    for data, code in [
        (playlist, "invalid_audio"),
        (encoded(SAMPLES[:800]), "audio_too_short"),
        (silence, "audio_too_long"),
    ]:
        with pytest.raises(InvalidRequest) as caught:
            read_audio(data, 16000)
        assert caught.value.code == code


def test_a_long_recording_is_cut_at_its_pauses():
    samples = np.ones(70 * 1000, np.float32)
    samples[27_000:27_200] = samples[55_500:55_700] = 0
    assert [len(own) for own in windows(samples, 1000, 30)] == [27_050, 28_450, 14_400]


def test_one_tenants_long_files_leave_a_place_for_anothers_clip(server):
    long_files = [encoded(np.roll(np.tile(SAMPLES, 30), shift)) for shift in range(8)]
    before = runs(server, "whisper")
    with ThreadPoolExecutor(8) as threads:
        others = [threads.submit(transcribe, server, "whisper", "busy", file) for file in long_files]
        wait_until(lambda: runs(server, "whisper") >= before + 2)
        transcribe(server, "whisper", fresh_key())
        assert sum(other.done() for other in others) < 4
        for other in others:
            other.result()
