"""These tests transcribe through the openai SDK, with exports of tiny random models and real ones from the hub."""

import io
import json
import re
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np
import openai
import pytest
from openai.types.audio import Transcription, TranscriptionStreamEvent, TranscriptionVerbose

from preheat.api.openai import subtitles
from preheat.backends.onnx.audio import read_audio
from preheat.backends.onnx.files import find_export
from preheat.backends.onnx.timestamps import Timestamps
from preheat.backends.onnx.voice_activity import cut_to_fit, find_windows
from preheat.cache.snapshot import snapshot_generated
from preheat.cache.snapshot.folder import inspect
from preheat.errors import InvalidRequest, StartupError
from preheat.events import Segment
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
GRANULARITIES = "timestamp_granularities[]"
CROSS_ATTENTION_TYPE_TAG = 2
SPOKEN_SECONDS = 3.5
"""The sentence in `SPEECH` starts at once, and ends after so long."""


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


def transcribe_verbosely(server, model, samples, **fields):
    """Returns the `verbose_json` of the samples, which must fit the SDK's type exactly."""
    create = sdk(server).audio.transcriptions.with_raw_response.create
    raw = create(model=model, file=("audio", audio_file(samples)), response_format="verbose_json", **fields)
    return strictly(TranscriptionVerbose, json.loads(raw.content))


def noise(seconds, decibels, slope=0):
    """Returns noise of this loudness, against full scale. A slope of 0 is white, 0.5 pink and 1 brown."""
    length = int(seconds * SAMPLE_RATE)
    spectrum = np.fft.rfft(np.random.default_rng(0).normal(size=length))
    samples = np.fft.irfft(spectrum / np.maximum(np.fft.rfftfreq(length, 1 / SAMPLE_RATE), 20) ** slope)
    return (samples / samples.std() * 10 ** (decibels / 20)).astype(np.float32)


def silence(seconds):
    return np.zeros(int(seconds * SAMPLE_RATE), np.float32)


def spoken_at(starts, background):
    """Returns the background, with the sentence added at each of these seconds."""
    samples = background.copy()
    for start in starts:
        samples[int(start * SAMPLE_RATE) :][: len(SAMPLES)] += SAMPLES
    return samples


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


@pytest.mark.slow
@pytest.mark.parametrize("model", [WHISPER_TINY, MOONSHINE_TINY])
def test_pretrained_models_time_each_sentence_of_a_long_recording_and_add_no_words(pretrained_server, model):
    starts = [5, 48, 53]
    answer = transcribe_verbosely(pretrained_server, model, spoken_at(starts, noise(117, -55, slope=0.5)))
    assert (answer.language, answer.duration) == ("en", 117)
    assert answer.text == " ".join(segment.text for segment in answer.segments)
    for segment, start in zip(answer.segments, starts, strict=True):
        assert re.fullmatch(r"[\w' ]+ cold today,? and we are going home\.?", segment.text)
        assert (segment.start, segment.end) == pytest.approx((start, start + SPOKEN_SECONDS), abs=1)
        assert -1 < segment.avg_logprob < 0


@pytest.mark.slow
@pytest.mark.parametrize("model", [WHISPER_TINY, MOONSHINE_TINY])
def test_pretrained_models_hear_a_quiet_sentence_and_nothing_in_the_minute_after_it(pretrained_server, model):
    file = audio_file(spoken_at([0], silence(64)) / 100)
    text, _ = transcribe(pretrained_server, model, file=file)
    assert re.fullmatch(r"[\w' ]+ cold today,? and we are going home\.?", text)


@pytest.mark.parametrize("model", ["whisper", "moonshine"])
@pytest.mark.parametrize("samples", [silence(3), noise(3, -60)], ids=["zeros", "noise"])
def test_silence_gives_no_words_in_any_format(server, model, samples):
    create = sdk(server).audio.transcriptions.create
    fields = {"model": model, "file": ("a.flac", audio_file(samples))}
    assert create(**fields).text == ""
    assert [create(response_format=name, **fields) for name in ("text", "srt", "vtt")] == ["\n", "", "WEBVTT\n\n"]
    assert [event.text for event in create(stream=True, **fields) if event.type == "transcript.text.done"] == [""]
    verbose = transcribe_verbosely(server, model, samples)
    assert (verbose.text, verbose.segments, verbose.duration) == ("", [], 3)


def test_subtitles_have_the_segments_of_verbose_json(server):
    samples = spoken_at([2, 70], silence(80))
    verbose = transcribe_verbosely(server, "whisper", samples, language="de", timestamp_granularities=["segment"])
    first, second = verbose.segments
    assert (verbose.language, first.start, second.start) == ("de", 1.75, 69.75)

    create = sdk(server).audio.transcriptions.create
    fields = {"model": "whisper", "file": ("a.flac", audio_file(samples)), "language": "de"}
    assert create(response_format="srt", **fields) == (
        f"1\n00:00:01,750 --> 00:00:05,650\n{first.text}\n\n2\n00:01:09,750 --> 00:01:13,650\n{second.text}\n\n"
    )
    assert create(response_format="vtt", **fields).startswith(f"WEBVTT\n\n00:00:01.750 --> 00:00:05.650\n{first.text}")


def test_a_segments_text_cannot_break_its_cue():
    segments = [Segment(59.9996, 3601.5, "a <b>\n\n--> c", (), 0, 0, 0)]
    assert subtitles.srt(segments) == "1\n00:01:00,000 --> 01:00:01,500\na <b> → c\n\n"
    assert subtitles.vtt(segments) == "WEBVTT\n\n00:01:00.000 --> 01:00:01.500\na &lt;b&gt; --&gt; c\n\n"


def test_a_model_without_timestamps_gives_short_segments_of_unbroken_speech(server):
    unbroken = np.tile(SAMPLES[: int(SPOKEN_SECONDS * SAMPLE_RATE)], 10)
    segments = transcribe_verbosely(server, "moonshine", unbroken).segments
    assert [segment.start for segment in segments] == [0] + [segment.end for segment in segments[:-1]]
    assert segments[-1].end == 10 * SPOKEN_SECONDS
    assert max(segment.end - segment.start for segment in segments) <= 10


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
        ({"response_format": "diarized_json"}, "response_format"),
        ({"response_format": "srt", "stream": True}, "stream"),
        ({"response_format": "verbose_json", "timestamp_granularities": ["word", "segment"]}, GRANULARITIES),
        ({"timestamp_granularities": ["segment"]}, GRANULARITIES),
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


def test_a_long_utterance_is_cut_in_its_longest_gaps():
    samples = np.ones(70_000, np.float32)
    samples[26_000:26_100] = 0
    samples[27_000:27_200] = 0
    samples[55_500:55_700] = 0
    parts = cut_to_fit(samples, slice(0, 70_000), sample_rate=1000, window_samples=30_000)
    assert list(parts) == [slice(0, 27_100), slice(27_100, 55_600), slice(55_600, 70_000)]


def window_times(samples, max_pause_seconds=0):
    windows = find_windows(samples, SAMPLE_RATE, 30, max_pause_seconds)
    return [(window.start / SAMPLE_RATE, window.stop / SAMPLE_RATE) for window in windows]


def test_steady_sounds_and_clicks_are_not_speech():
    hum = np.sin(np.arange(5 * SAMPLE_RATE, dtype=np.float32) * (2 * np.pi * 240 / SAMPLE_RATE)) / 100
    click = np.ones(16, np.float32)
    sounds = [silence(2), noise(30, -70), noise(30, -40, 0.5), hum, silence(2), click, silence(2), noise(30, -20, 1)]
    assert window_times(np.concatenate(sounds)) == []


@pytest.mark.parametrize(("gain", "background"), [(0.001, silence(12)), (1, noise(12, -22))], ids=["faint", "in noise"])
def test_speech_is_found_however_faint_or_noisy(gain, background):
    [times] = window_times(spoken_at([4], background) * gain)
    assert times == pytest.approx((4, 4 + SPOKEN_SECONDS), abs=0.3)


def test_utterances_share_a_window_while_it_has_room_and_their_pauses_are_short():
    samples = spoken_at([*range(0, 35, 5), 40], silence(50))
    np.testing.assert_allclose(window_times(samples, 2.5), [(0, 28.5), (30, 33.5), (40, 43.5)], atol=0.3)


@pytest.mark.parametrize("seed", range(5))
def test_constrained_timestamps_give_ordered_segments_within_the_window(seed):
    timestamps = Timestamps(first_token=20, end_token=10)
    random = np.random.default_rng(seed)
    tokens = []
    for _ in range(40):
        logits = random.normal(size=1521).astype(np.float32)
        logits[:10] += 5
        logits[11:20] += 10  # special tokens, which must never be chosen
        timestamps.constrain(logits, tokens, window_seconds=8)
        tokens.append(int(logits.argmax()))
        if tokens[-1] == timestamps.end_token:
            break
    segments = list(timestamps.segments(tokens, window_seconds=8))
    times = [time for segment in segments for time in (segment.start, segment.end)]
    assert times == sorted(times)
    assert 0 <= times[0] <= 1
    assert times[-1] <= 8
    assert all(token <= timestamps.end_token for segment in segments for token in tokens[segment.positions])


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
