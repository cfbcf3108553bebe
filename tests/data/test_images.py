import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from PIL import Image

from planc.base.errors import InputError
from planc.data.dataset import open_dataset
from planc.data.detection.letterbox import Letterbox
from planc.data.images import read_image
from planc.formats.data import DataSpec, Preprocess
from planc.runtime.session import InputSpec

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)


def opened(folder, preprocess="raw", shape=(1, 3, 4, 6), dtype=np.float32, shapes=None):
    return open_dataset(DataSpec(preprocess=preprocess), [InputSpec("x", np.dtype(dtype), shape)], folder, shapes)


def first(*arguments, **options):
    return opened(*arguments, **options).batch([0])["x"][0]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "photos").mkdir()
    Image.fromarray(PIXELS).save(tmp_path / "photos" / "a.png")
    return tmp_path / "photos"


def test_normalisation_and_layout_follow_the_plan_and_the_model(folder):
    expected = (PIXELS / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    np.testing.assert_allclose(first(folder, "imagenet"), expected.transpose(2, 0, 1), atol=1e-5)
    np.testing.assert_allclose(first(folder, "imagenet", ("n", 4, 6, 3)), expected, atol=1e-5)
    caffe = Preprocess(channels="bgr", scale=1.0, mean=[1.0, 2.0, 3.0])
    np.testing.assert_array_equal(first(folder, caffe, (1, 4, 6, 3)), PIXELS[..., ::-1] - [1, 2, 3])
    np.testing.assert_array_equal(first(folder, "raw", (1, 4, 6, 3), np.uint8), PIXELS)
    np.testing.assert_allclose(first(folder, shape=(1, 1, 4, 6))[0], PIXELS @ [0.299, 0.587, 0.114], atol=0.51)


def test_crop_keeps_the_centre_and_letterbox_pads_around_it(folder):
    crop = Preprocess(resize="crop", scale=1.0)
    np.testing.assert_array_equal(first(folder, crop, (1, 4, 4, 3)), PIXELS[:, 1:5])
    closer = Preprocess(resize="crop", crop_fraction=0.5, scale=1.0)
    np.testing.assert_array_equal(first(folder, closer, (1, 2, 2, 3)), PIXELS[1:3, 2:4])
    boxed = first(folder, Preprocess(resize="letterbox", scale=1.0), (1, 6, 6, 3))
    np.testing.assert_array_equal(boxed, np.pad(PIXELS, ((1, 1), (0, 0), (0, 0)), constant_values=114))


def test_a_dynamic_size_comes_from_the_shapes(folder):
    assert first(folder, shape=("n", 3, "h", "w"), shapes={"": (1, 3, 8, 10)}).shape == (3, 8, 10)
    with pytest.raises(InputError, match="--shape x="):
        opened(folder, shape=("n", 3, "h", "w"))


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PIXELS)).save(tmp_path / "turned.png", exif=exif)
    np.testing.assert_array_equal(read_image(tmp_path / "turned.png"), PIXELS)


@pytest.mark.parametrize(
    "image",
    [
        Image.new("L", (2, 2), 100),
        Image.new("LA", (2, 2), (100, 9)),
        Image.new("RGBA", (2, 2), (100, 100, 100, 9)),
        Image.new("L", (2, 2), 100).convert("P"),
        Image.new("I;16", (2, 2), 100 * 257),
    ],
    ids=lambda image: image.mode,
)
def test_every_colour_mode_becomes_rgb(tmp_path, image):
    image.save(tmp_path / "a.png")
    np.testing.assert_array_equal(read_image(tmp_path / "a.png"), np.full((2, 2, 3), 100))


@pytest.mark.parametrize(
    ("name", "white"), [("a.pgm", np.uint16(65535)), ("a.tif", np.uint16(65535)), ("a.tif", np.float32(1))]
)
def test_deep_images_keep_their_greys(tmp_path, name, white):
    Image.fromarray((np.array([[0, 0.2, 0.6, 1]]) * white).astype(white.dtype)).save(tmp_path / name)
    assert np.asarray(read_image(tmp_path / name))[0, :, 0].tolist() == [0, 51, 153, 255]


@pytest.mark.parametrize("values", [np.int32([[0, 70_000]]), np.float32([[0, 300]]), np.float32([[0, np.nan]])])
def test_an_image_without_a_known_white_is_refused(tmp_path, values):
    Image.fromarray(values).save(tmp_path / "a.tif")
    with pytest.raises(InputError, match="does not say which is white"):
        read_image(tmp_path / "a.tif")


def test_the_yolo_preset_and_the_detector_resize_as_opencv_does(folder):
    noise = np.random.default_rng(0).integers(0, 256, (50, 100, 3), np.uint8)
    Image.fromarray(noise).save(folder / "a.png")
    drawn = np.asarray(Letterbox((100, 50), (28, 28)).draw(Image.fromarray(noise)))
    np.testing.assert_allclose(first(folder, "yolo", (1, 28, 28, 3)) * 255, drawn, atol=1e-3)
    np.testing.assert_allclose(drawn[7:21].astype(int), cv2.resize(noise, (28, 14)).astype(int), atol=1)


def test_the_hash_in_released_locks_still_fits(tmp_path):
    for name in ("train/a.pgm", "val/b.pgm"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_bytes(b"P5 1 1 255\n" + name[0].encode())
    assert opened(tmp_path, "yolo").fingerprint() == "6aed70444ceab2f6f379db379c3f1e50d0ef1d7b4ce920e94f86f7ca0fe23fee"


def test_stray_files_are_ignored_and_suffixes_have_any_case(folder):
    Image.fromarray(PIXELS).save(folder / "B.JPG")
    (folder / "__MACOSX").mkdir()
    for name in (".DS_Store", "._a.png", "Thumbs.db", "notes.txt", "__MACOSX/a.png"):
        (folder / name).write_text("stray")
    (folder / "loop").symlink_to(folder)
    dataset = opened(folder)
    assert (dataset.batch(range(len(dataset)))["x"].shape, dataset.labels) == ((2, 3, 4, 6), None)


def test_fingerprint_follows_content_and_preprocessing_but_not_location(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    assert opened(copy).fingerprint() == opened(folder).fingerprint() != opened(folder, "unit").fingerprint()
    Image.fromarray(PIXELS[::-1]).save(copy / "a.png")
    assert opened(copy).fingerprint() != opened(folder).fingerprint()


def test_cached_samples_are_decoded_on_their_first_read_only(folder):
    for name in "bcd":
        Image.new("L", (6, 4), ord(name)).save(folder / f"{name}.png")
    dataset = opened(folder)
    (folder / "c.png").write_bytes(b"damaged, but never read")
    cached = dataset.subset([3, 1]).cached()
    with ThreadPoolExecutor(4) as pool:
        batches = list(pool.map(cached.batch, [[0, 1]] * 16))
    for batch in [*batches, pickle.loads(pickle.dumps(cached)).batch([0, 1])]:
        assert batch["x"][:, 0, 0, 0].tolist() == [ord("d"), ord("b")]
    shutil.rmtree(folder)
    assert cached.batch([0, 1])["x"][:, 0, 0, 0].tolist() == [ord("d"), ord("b")]


@pytest.mark.parametrize("keep", [0, 20, 60])
def test_an_unreadable_image_is_named(folder, keep):
    (folder / "a.png").write_bytes((folder / "a.png").read_bytes()[:keep])
    with pytest.raises(InputError, match=r"a\.png: is not a readable image"):
        first(folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preprocess": None}, "photos: holds images, but their preprocessing is not stated"),
        ({"shape": (1, 8, 4, 6)}, "neither NCHW nor NHWC"),
        ({"shape": (1, 72)}, "neither NCHW nor NHWC"),
        ({"preprocess": "imagenet", "shape": (1, 1, 4, 6)}, "mean: has 3 values"),
        ({"preprocess": "unit", "dtype": np.uint8}, "takes uint8"),
    ],
)
def test_images_that_cannot_feed_the_model_are_refused(folder, options, message):
    with pytest.raises(InputError, match=message):
        opened(folder, **options)


def test_a_path_without_samples_is_named(tmp_path):
    with pytest.raises(InputError, match="holds no images"):
        opened(tmp_path)
    with pytest.raises(InputError, match="absent: cannot be read"):
        opened(tmp_path / "absent")
    with pytest.raises(InputError, match="--data"):
        opened(None)
