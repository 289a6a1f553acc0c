import struct

import jax
import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import signal

from seqjax import UsageError, audio
from tests.media import tones

WORDS = ["do", "fa", "re"]


def test_log_mel_is_the_textbooks():
    samples = np.random.default_rng(0).normal(0, 0.1, 3210)
    transform = signal.ShortTimeFFT(signal.get_window("hann", 400), 160, 16_000, mfft=512)
    power = transform.spectrogram(samples, detr="constant", p0=0, p1=21)
    mels = np.linspace(*(2595 * np.log10(1 + np.array([20, 7200]) / 700)), 66)
    edges = 700 * (10 ** (mels / 2595) - 1)
    low, middle, high = (edges[start : start + 64, None] for start in range(3))
    filters = np.minimum((transform.f - low) / (middle - low), (high - transform.f) / (high - middle)).clip(0)
    np.testing.assert_allclose(audio.log_mel(samples, 16_000), np.log(filters @ power).T, 1e-3, 1e-3)


@settings(max_examples=25)
@given(
    st.sampled_from([8000, 11_025, 16_000, 22_050, 44_100, 48_000, 15_999]),
    st.lists(st.integers(0, 5000), max_size=6),
    st.integers(0, 5000),
)
def test_a_stream_has_the_features_of_the_whole(rate, cuts, length):
    samples = np.random.default_rng(0).normal(0, 0.1, (length, 2))
    pieces = audio.stream_log_mel(np.split(samples, sorted(cuts)), rate)
    np.testing.assert_array_equal(np.concatenate(list(pieces)), audio.log_mel(samples, rate))


@pytest.mark.parametrize(
    ("name", "rate", "subtype", "channels"),
    [
        ("a.wav", 8000, "PCM_16", 1),
        ("a.flac", 44_100, "PCM_24", 2),
        ("a.WAV", 22_050, "FLOAT", 2),
        ("a.raw", 96_000, "PCM_32", 6),
    ],
)
def test_any_rate_and_channels_give_the_same_features(tmp_path, name, rate, subtype, channels):
    samples = np.zeros((len(sound := tones(WORDS, rate)), channels))
    samples[:, -2:] = sound[:, None] * channels / min(2, channels)
    soundfile.write(tmp_path / name, samples, rate, subtype, format="FLAC" if "flac" in name else "WAV")
    found, expected = audio.read_log_mel(tmp_path / name), audio.log_mel(tones(WORDS), 16_000)
    is_audible = expected[2:-2] > expected.max() - 12
    assert found.shape == expected.shape == (73, 64) and is_audible.mean() > 0.1
    np.testing.assert_allclose(found[2:-2][is_audible], expected[2:-2][is_audible], atol=0.05)


@pytest.mark.parametrize(("dtype", "scale", "zero"), [(np.int16, 2**15, 0), (np.uint8, 2**7, 128)])
def test_integers_are_pcm(dtype, scale, zero):
    levels = np.round(tones(WORDS) * scale)
    found = audio.log_mel((levels + zero).astype(dtype), 16_000)
    np.testing.assert_array_equal(found, audio.log_mel(levels / scale, 16_000))


@pytest.mark.parametrize(
    ("samples", "rate", "message"),
    [
        (np.zeros((2, 900)), 8000, r"\[N, channels\]"),
        (b"\0\0", 8000, "expected numbers"),
        ([0.0], 44.1, "rate"),
    ],
)
def test_samples_that_are_no_sound_are_refused(samples, rate, message):
    with pytest.raises(UsageError, match=message):
        audio.log_mel(samples, rate)


@pytest.mark.parametrize("name", ["a.wav", "a.flac"])
def test_a_file_that_was_cut_short_is_refused(tmp_path, name):
    soundfile.write(path := tmp_path / name, tones(WORDS * 3), 16_000)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(UsageError, match=r"cut short|not a whole"):
        audio.read_log_mel(path)


def test_a_file_that_was_written_to_a_pipe_is_whole(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", tones(WORDS), 16_000)
    expected, content = audio.read_log_mel(path), bytearray(path.read_bytes())
    content[4:8] = content[40:44] = struct.pack("<I", 2**32 - 1)
    path.write_bytes(content)
    np.testing.assert_array_equal(audio.read_log_mel(path), expected)


def test_spec_augment_masks_ranges_of_each_rows_own_frames():
    lengths = np.array([100, 25] * 300)
    kept = np.asarray(audio.spec_augment(jax.random.key(0), np.ones((600, 100, 64)), lengths, time_masks=1))
    bands, frames = kept.any(1), kept.any(2)
    np.testing.assert_array_equal(kept, frames[:, :, None] & bands[:, None])
    assert (~bands).sum(1).max() <= 28 and (~bands).any(0).all() and frames[1::2, 25:].all()
    # A mask is 5 frames wide on average, and a row of 25 frames has a quarter of one.
    assert [(~frames[start::2]).sum(1).mean() for start in (0, 1)] == pytest.approx([5, 1.25], rel=0.25)


@pytest.mark.slow
def test_warping_interpolates_along_both_axes():
    lengths, shortest = np.array([30, 40, 1] * 200), np.array([28, 0, 1] * 200)
    features = np.random.default_rng(0).random((600, 40, 8), np.float32)
    found, stretched = audio.warp(jax.random.key(0), features, lengths, shortest, tempo=0.2, pitch=0)
    assert [{*np.asarray(stretched)[row::3].tolist()} for row in range(3)] == [
        {*range(28, 37)},
        {*range(32, 41)},
        {1},
    ]
    for new, old, count, length in zip(np.asarray(found), features, stretched, lengths, strict=True):
        expected = np.interp(np.linspace(0, length - 1, count), np.arange(length), old[:length, 3])
        np.testing.assert_allclose(new[:count, 3], expected, atol=1e-5)

    ramps = np.broadcast_to(np.arange(8.0), (600, 40, 8))
    found = np.asarray(audio.warp(jax.random.key(0), ramps, lengths, shortest, tempo=0, pitch=0.1)[0])[:, 0]
    np.testing.assert_allclose(found, np.minimum(found[:, 1:2] * np.arange(8), 7), atol=1e-5)
    assert 0.9 <= found[:, 1].min() < 0.92 and 1.08 < found[:, 1].max() <= 1.1


def test_the_low_pass_reaches_down_to_a_rate_of_8_khz():
    found = np.asarray(audio.low_pass(jax.random.key(0), np.ones((400, 2, 64)), 0.25, -1))
    kept = (found[:, 0] > 0).sum(1)
    np.testing.assert_array_equal(found[:, 1], np.where(np.arange(64) < kept[:, None], 1, -1))
    narrow = audio.log_mel(np.random.default_rng(0).normal(size=8000), 8000).mean(0)
    assert 0.15 < np.mean(kept < 64) < 0.3 and 0 <= np.sum(narrow > narrow[40] - 3) - kept.min() <= 4


def test_a_dc_offset_changes_nothing():
    samples = np.random.default_rng(0).normal(0, 0.01, 4000)
    np.testing.assert_allclose(*(audio.log_mel(samples + x, 16_000)[2:-2] for x in (0, 0.2)), atol=0.02)


@pytest.mark.parametrize("format", ["WAV", "FLAC", "OGG", "MP3", "AIFF", "NIST"])
def test_each_format_that_the_error_names_is_read(tmp_path, format):
    soundfile.write(path := tmp_path / "a", tones(WORDS), 16_000, format=format)
    assert audio.read_log_mel(path).shape == (73, 64)
    path.write_text("no sound")
    with pytest.raises(UsageError, match=format.replace("NIST", "SPHERE")):
        audio.read_log_mel(path)
