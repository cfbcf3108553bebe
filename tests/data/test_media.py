import json
import pickle

import av
import numpy as np
import onnx
import pytest
import soundfile

from planc.base.errors import InputError
from planc.base.notes import gathering
from planc.data.dataset import open_dataset
from planc.formats.data import DataSpec
from planc.graph.load import load
from planc.runtime.session import InputSpec
from tests.support import build

FLOAT = np.dtype(np.float32)
IMAGE_INPUTS = [InputSpec("x", FLOAT, ("batch", 3, 32, 32))]
WAVEFORM_INPUTS = [InputSpec("x", FLOAT, ("batch", "time"))]


def write_video(path, frames):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate=10, width=32, height=32, bit_rate=10**6)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame.astype(np.uint8), format="rgb24")))
        container.mux(stream.encode())
    return path


def create_tone(rate, seconds, frequency=440):
    return 0.5 * np.sin(2 * np.pi * frequency * np.arange(int(rate * seconds)) / rate)


def test_frames_are_evenly_spaced_over_all_videos(tmp_path):
    for name, levels in (("a.mp4", range(60)), ("b.mkv", range(60, 100))):
        write_video(tmp_path / name, [np.full((32, 32, 3), 2 * level) for level in levels])
    dataset = pickle.loads(pickle.dumps(open_dataset(DataSpec(preprocess="raw", samples=10), IMAGE_INPUTS, tmp_path)))
    assert dataset.batch(range(10))["x"].mean(axis=(1, 2, 3)) == pytest.approx(range(10, 200, 20), abs=3)
    assert dataset.group_ids.tolist() == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]
    assert dataset.name(6).endswith("b.mkv: frame 5")


def test_the_frames_of_a_scene_form_one_group(tmp_path):
    scenes = np.random.default_rng(0).integers(40, 200, (5, 4, 4, 3)).repeat(8, axis=1).repeat(8, axis=2)
    path = write_video(tmp_path / "a.mp4", [scene + step // 8 for scene in scenes for step in range(40)])
    group_ids = open_dataset(DataSpec(preprocess="raw"), IMAGE_INPUTS, path).group_duplicates().group_ids
    assert group_ids.tolist() == (np.arange(200) // 40).tolist()


@pytest.mark.parametrize("name", ["a.mp4", "a.avi", "a.mkv"])
def test_a_truncated_video_is_named(tmp_path, name):
    path = write_video(tmp_path / name, np.random.default_rng(0).integers(256, size=(40, 32, 32, 3)))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(InputError, match=f"{name}: .*truncated"):
        open_dataset(DataSpec(preprocess="raw"), IMAGE_INPUTS, path)


def test_audio_is_mixed_down_and_resampled(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.stack([2 * create_tone(44_100, 0.5), np.zeros(22_050)], axis=1), 44_100)
    soundfile.write(tmp_path / "b.flac", create_tone(8000, 0.25), 8000)
    (tmp_path / "labels.csv").write_text("file,label\na.wav,1\nb.flac,0\n")
    dataset = open_dataset(DataSpec(sample_rate=16_000), WAVEFORM_INPUTS, tmp_path).cached()
    for index, seconds in ((0, 0.5), (1, 0.25), (0, 0.5)):
        assert dataset.batch([index])["x"][0, 50:-50] == pytest.approx(create_tone(16_000, seconds)[50:-50], abs=0.01)
    assert dataset.labels.tolist() == [1, 0]
    assert [indices.tolist() for indices in dataset.groups(8)] == [[1], [0]]
    fixed = open_dataset(DataSpec(sample_rate=16_000), [InputSpec("x", FLOAT, (1, 1, 6000))], tmp_path)
    assert fixed.batch([0, 1])["x"].shape == (2, 1, 6000)
    assert not fixed.batch([1])["x"][..., 4000:].any()


def test_audio_needs_a_rate_and_whole_files(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", create_tone(8000, 1), 8000)
    with pytest.raises(InputError, match="sample rate is not stated"):
        open_dataset(None, WAVEFORM_INPUTS, tmp_path)
    for size, message in ((5000, "a.wav: is truncated"), (10, "a.wav: is not readable audio")):
        path.write_bytes(path.read_bytes()[:size])
        with pytest.raises(InputError, match=message):
            open_dataset(DataSpec(sample_rate=8000), WAVEFORM_INPUTS, tmp_path)


def test_a_log_mel_model_gets_its_own_features(tmp_path):
    onnx.save(build("(float[N,80,T] x) => (float[N,80,T] y)", "y = Relu(x)"), tmp_path / "model.onnx")
    config = {"feature_extractor_type": "WhisperFeatureExtractor", "chunk_length": 2, "sampling_rate": 16_000}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    soundfile.write(tmp_path / "high.wav", create_tone(22_050, 1, 4000), 22_050)
    soundfile.write(tmp_path / "low.wav", create_tone(8000, 0.5, 1000), 8000)
    with gathering() as notes:
        dataset = open_dataset(None, load(tmp_path / "model.onnx").graph, tmp_path)
    features = dataset.batch([0, 1])["x"]
    assert (features.shape, dataset.shape_ids) == ((2, 80, 200), None)
    # 4,000 Hz and 1,000 Hz are 35.2 and 15 mels, and the 80 filters are 0.559 mels apart.
    assert features[:, :, 20].argmax(axis=1).tolist() == [62, 26]
    assert "WhisperFeatureExtractor at 16000 Hz" in notes[0]


@pytest.mark.parametrize("name", ["a.mp3", "a.ogg"])
def test_truncated_compressed_audio_is_named(tmp_path, name):
    soundfile.write(path := tmp_path / name, np.random.default_rng(0).uniform(-0.5, 0.5, 80_000), 16_000)
    spec = DataSpec(sample_rate=16_000)
    assert open_dataset(spec, WAVEFORM_INPUTS, path).batch([0])["x"].shape == (1, 80_000)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(InputError, match=f"{name}: is truncated"):
        open_dataset(spec, WAVEFORM_INPUTS, path).batch([0])


def test_waveforms_are_normalized_as_the_model_states(tmp_path):
    onnx.save(build("(float[N,T] x) => (float[N,T] y)", "y = Relu(x)"), tmp_path / "model.onnx")
    config = {"do_normalize": True, "feature_size": 1, "sampling_rate": 16_000}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    soundfile.write(tmp_path / "a.wav", create_tone(8000, 0.5), 8000)
    waveform = open_dataset(None, load(tmp_path / "model.onnx").graph, tmp_path).batch([0])["x"]
    assert (waveform.shape, waveform.std()) == ((1, 8000), pytest.approx(1, abs=1e-3))
