"""These tests transcribe through the openai SDK, with exports of tiny random models and real ones from the hub."""

import io
import json
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np
import openai
import pytest
from openai.types.audio import Transcription, TranscriptionStreamEvent

from preheat.backends.onnx.audio import read_audio, split_into_windows
from preheat.backends.onnx.files import find_export
from preheat.cache.snapshot import snapshot_generated
from preheat.cache.snapshot.folder import inspect
from preheat.errors import InvalidRequest, StartupError
from tests.support.chat import fresh_key, payloads, post, refusal, sdk, strictly
from tests.support.models import EXPORTS
from tests.support.needs import missing
from tests.support.server import Server, wait_until
from tests.support.stores import Valkey

SAMPLE_RATE = 16000
SPEECH = (EXPORTS / "speech.flac").read_bytes()
SAMPLES = read_audio(SPEECH, SAMPLE_RATE)
WHISPER_TINY = "Xenova/whisper-tiny"
MOONSHINE_TINY = "onnx-community/moonshine-tiny-ONNX"
ROUTE = "/v1/audio/transcriptions"
CROSS_ATTENTION_TYPE_TAG = 2


def audio_file(samples, container="flac", codec="flac", rate=SAMPLE_RATE, layout="mono"):
    """Returns the bytes of a file in this format that holds the samples, which are mono at `SAMPLE_RATE`."""
    frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
    frame.sample_rate = SAMPLE_RATE
    frame.pts = 0
    frame.time_base = Fraction(1, SAMPLE_RATE)
    data = io.BytesIO()
    with av.open(data, "w", container) as file:
        stream = file.add_stream(codec, rate=rate, layout=layout)
        file.mux([*stream.encode(frame), *stream.encode()])
    return data.getvalue()


def transcribe(server, model, key="key", file=SPEECH, **fields):
    """Returns the transcript, and the tier that had the audio's KV, which is "none" if the encoder ran."""
    raw = sdk(server, key).audio.transcriptions.with_raw_response.create(model=model, file=("audio", file), **fields)
    return strictly(Transcription, json.loads(raw.content)).text, raw.headers["x-preheat-cache-tier"]


def encoder_runs(server, model):
    return server.stats()["models"][model]["encoder_runs"]


def check_reference_cases(server, model, cases):
    """Checks each case's text twice. The encoder must run once for all of a tenant's cases, and again for another's."""
    key = fresh_key()
    runs_before = encoder_runs(server, model)
    for index, case in enumerate(cases * 2):
        expected_tier = "none" if index == 0 else "ram"
        assert transcribe(server, model, key, **case["asked"]) == (case["text"], expected_tier)
    assert encoder_runs(server, model) == runs_before + 1
    assert transcribe(server, model, fresh_key(), **cases[-1]["asked"]) == (cases[-1]["text"], "none")
    assert encoder_runs(server, model) == runs_before + 2


@pytest.fixture(scope="module")
def server():
    """Serves the tiny random exports of both families."""
    with Server(EXPORTS / "whisper", EXPORTS / "moonshine", "--max-body", "4MiB") as server:
        yield server


@pytest.fixture(scope="module")
def pretrained_server():
    """Serves real models of both families, which are downloaded from the hub."""
    for source in (WHISPER_TINY, MOONSHINE_TINY):
        try:
            find_export(source)
        except StartupError as error:
            missing(f"{source}: {error}")
    with Server(WHISPER_TINY, MOONSHINE_TINY) as server:
        yield server


@pytest.mark.parametrize("model", ["whisper", "moonshine"])
def test_tiny_exports_match_transformers_cold_and_warm(server, model):
    check_reference_cases(server, model, json.loads((EXPORTS / model / "cases.json").read_text()))


@pytest.mark.slow
def test_pretrained_whisper_matches_transformers_cold_and_warm(pretrained_server):
    check_reference_cases(pretrained_server, WHISPER_TINY, json.loads((EXPORTS / "whisper-tiny.json").read_text()))


def test_pretrained_moonshine_transcribes_each_window_of_a_long_recording(pretrained_server):
    pause = np.zeros(24 * SAMPLE_RATE, np.float32)
    file = audio_file(np.concatenate([SAMPLES, pause, SAMPLES]))
    cold_text, _ = transcribe(pretrained_server, MOONSHINE_TINY, file=file)
    assert cold_text.count("going home") == 2
    assert transcribe(pretrained_server, MOONSHINE_TINY, file=file) == (cold_text, "ram")


def test_concurrent_requests_run_the_encoder_once_and_other_audio_runs_it_again(server):
    key = fresh_key()
    runs_before = encoder_runs(server, "whisper")
    with ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(lambda _: transcribe(server, "whisper", key), range(4)))
    assert len({text for text, _ in answers}) == 1
    assert encoder_runs(server, "whisper") == runs_before + 1
    transcribe(server, "whisper", key, audio_file(SAMPLES[1:]))
    assert encoder_runs(server, "whisper") == runs_before + 2


@pytest.mark.slow
def test_cross_attention_goes_through_the_disk_and_the_shared_tier_and_is_purged(tmp_path, valkey_server):
    model = EXPORTS / "moonshine"
    with Valkey(valkey_server) as store:
        disk_flags = ["--cache-dir", tmp_path]
        shared_flags = ["--shared-cache", store.url, "--shared-timeout", "5s"]
        with Server(model, *shared_flags, *disk_flags) as server:
            cold_text, cold_tier = transcribe(server, "any")
            assert cold_tier == "none"
        with Server(model, *disk_flags) as server:
            assert transcribe(server, "any") == (cold_text, "disk")
        with Server(model, *shared_flags) as server:
            assert transcribe(server, "any") == (cold_text, "shared")
            server.http.delete("/cache")
            assert transcribe(server, "any") == (cold_text, "none")

    [path] = tmp_path.glob("*/*.snapshot")
    header = inspect(path)[0]
    entry = snapshot_generated.KvCacheEntry.GetRootAs(path.read_bytes()[header.size :])
    assert entry.Layers(0).TypeTag() == CROSS_ATTENTION_TYPE_TAG


def test_plain_text_in_a_regional_language_and_a_stream_give_the_same_transcript_as_json(server):
    create = sdk(server).audio.transcriptions.create
    fields = {"model": "whisper", "file": ("a.flac", SPEECH)}
    expected = create(language="de", **fields).text
    assert create(response_format="text", language="de-AT", **fields) == f"{expected}\n"

    form = {"model": "whisper", "language": "de", "stream": "true"}
    response = server.http.post(ROUTE, files={"file": SPEECH}, data=form)
    events = payloads(response.text.split("\n"))[:-1]
    delta, done = (strictly(TranscriptionStreamEvent, event) for event in events)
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


def test_a_body_that_uploads_no_file_is_refused_with_advice(server):
    as_json = server.http.post(ROUTE, json={"model": "whisper"})
    assert "-F file=@" in refusal(as_json)["message"]
    as_text_field = server.http.post(ROUTE, files={"file": (None, "a"), "model": (None, "whisper")})
    assert "-F file=@" in refusal(as_text_field)["message"]


def test_a_malformed_form_is_refused(server):
    refusal(server.http.post(ROUTE, content=b"junk", headers={"Content-Type": "multipart/form-data; boundary=a"}))


def test_an_upload_over_the_body_limit_is_refused(server):
    refusal(server.http.post(ROUTE, files={"file": bytes(5 << 20)}), 413)


def test_a_chat_request_to_a_speech_model_is_pointed_to_the_transcription_route(server):
    assert ROUTE in refusal(post(server, model="whisper"), 404)["message"]


@pytest.mark.parametrize(
    "audio_format",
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
def test_common_formats_and_rates_give_the_same_sound(audio_format):
    compared_length = len(SAMPLES) - 200  # a codec may pad or trim the end
    decoded = read_audio(audio_file(SAMPLES, *audio_format), SAMPLE_RATE)[:compared_length]
    assert len(decoded) == compared_length
    assert np.corrcoef(decoded, SAMPLES[:compared_length])[0, 1] > 0.9


def refusal_code(data):
    """Returns the code of the error with which this audio file is refused."""
    with pytest.raises(InvalidRequest) as caught:
        read_audio(data, SAMPLE_RATE)
    return caught.value.code


def test_a_playlist_is_refused_and_opens_no_file(tmp_path):
    (tmp_path / "secret.flac").write_bytes(SPEECH)
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:9,\n{tmp_path}/secret.flac\n#EXT-X-ENDLIST\n"
    assert refusal_code(playlist.encode()) == "invalid_audio"


def test_audio_that_is_too_short_or_too_long_is_refused():
    assert refusal_code(audio_file(SAMPLES[:800])) == "audio_too_short"
    long_silence = np.zeros(31 * 60 * SAMPLE_RATE, np.float32)
    assert refusal_code(audio_file(long_silence)) == "audio_too_long"


def test_a_long_recording_is_cut_at_its_pauses():
    samples = np.ones(70_000, np.float32)
    samples[27_000:27_200] = 0
    samples[55_500:55_700] = 0
    windows = split_into_windows(samples, sample_rate=1000, window_seconds=30)
    assert [len(window) for window in windows] == [27_050, 28_450, 14_400]


def test_one_tenants_long_files_do_not_hold_up_another_tenants_clip(server):
    # Each file is shifted differently, so that none hits another's KV.
    long_files = [audio_file(np.roll(np.tile(SAMPLES, 30), shift)) for shift in range(8)]
    runs_before = encoder_runs(server, "whisper")
    with ThreadPoolExecutor(8) as threads:
        long_requests = [threads.submit(transcribe, server, "whisper", "busy", file) for file in long_files]
        wait_until(lambda: encoder_runs(server, "whisper") >= runs_before + 2)
        transcribe(server, "whisper", fresh_key())
        assert sum(request.done() for request in long_requests) < 4
        for request in long_requests:
            request.result()
