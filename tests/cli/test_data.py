import struct

import numpy as np
import pytest
from PIL import Image, ImageOps

from graphq import GraphqError
from graphq.cli.data import Batches
from graphq.cli.images import Images
from graphq.ir import INT64
from tests.store.samples import H, N, T, W, floats, given

IMAGE = [given("image", N, 3, H, W)]
TEXT = [given("ids", N, T, dtype=INT64), given("mask", N, T, dtype=INT64)]
X, IDS = floats(6, 3, 4, 5), np.arange(12).reshape(3, 4)
PLAIN = Images((2, 4), (0.0,), (1.0,))
PIXELS = np.arange(24, dtype=np.uint8).reshape(2, 4, 3) * 10


def read(path, inputs=IMAGE, images=PLAIN):
    return [np.concatenate(arrays) for arrays in zip(*Batches(path, inputs, images), strict=True)]


@pytest.mark.parametrize(
    "array", [X, X.astype(">f8"), np.asfortranarray(X), X.reshape(3, 2, 3, 4, 5)], ids=np.shape
)
def test_an_array_is_read_however_numpy_saved_it(array, tmp_path):
    np.save(tmp_path / "a.npy", array)
    np.savez_compressed(tmp_path / "a.npz", whatever=array)
    for name in ("a.npy", "a.npz"):
        np.testing.assert_array_equal(read(tmp_path / name)[0], X, strict=True)


def test_a_folder_of_single_samples_is_read_in_order_without_its_litter(tmp_path):
    (tmp_path / "z").mkdir()
    for index, sample in enumerate(X):
        np.save(tmp_path / ("z" if index > 3 else "") / f"{index}.npy", sample)
    (tmp_path / "1.npy").rename(tmp_path / "1.NPY")
    for litter in ("._0.npy", ".DS_Store", "Thumbs.db", "labels.txt"):
        (tmp_path / litter).write_text("litter")
    np.testing.assert_array_equal(read(tmp_path)[0], X)


def test_linked_folders_are_read_once_each_and_cycles_end(tmp_path):
    for index, folder in enumerate(["data/given", "cats", "cats/kittens", "data/held_out"]):
        (tmp_path / folder).mkdir(parents=True)
        np.save(tmp_path / folder / "a.npy", X[index])
    links = {"b": "cats", "c": "cats/kittens", "self": "data/given", "up": "data"}
    for name, target in links.items():
        (tmp_path / "data/given" / name).symlink_to(tmp_path / target)
    (tmp_path / "cats/kittens/back").symlink_to(tmp_path / "cats")
    np.testing.assert_array_equal(read(tmp_path / "data/given")[0], X[:3])


def test_what_cannot_be_read_is_counted_once(tmp_path, caplog):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    (tmp_path / "b.CR2").write_text("raw")
    (tmp_path / "labels.txt").write_text("cat")
    (tmp_path / "moved").symlink_to("nowhere")
    (tmp_path / "ring.png").symlink_to("ring.png")
    batches = Batches(tmp_path, IMAGE, PLAIN)
    assert len([*batches, *batches]) == 2
    [message] = caplog.messages
    assert f"3 unreadable file(s), starting with {tmp_path / 'b.CR2'}" in message


def test_a_fixed_batch_size_splits_the_array(tmp_path):
    np.save(tmp_path / "a.npy", X)
    batches = Batches(tmp_path / "a.npy", [given("x", 2, 3, 4, 5)], PLAIN)
    assert [len(x) for (x,) in batches] == [2, 2, 2]


def test_several_inputs_go_by_name_or_by_position(tmp_path):
    np.savez(tmp_path / "a.npz", labels=IDS[:, 0], mask=IDS > 2, ids=IDS.astype(np.int32))
    np.savez(tmp_path / "b.npz", IDS, IDS > 2)
    for name in ("a.npz", "b.npz"):
        np.testing.assert_array_equal(read(tmp_path / name, TEXT), [IDS, IDS > 2])


@pytest.mark.parametrize(
    ("arrays", "inputs", "message"),
    [
        ({"tokens": IDS, "mask": IDS}, TEXT, "takes ids, mask"),
        ({"ids": IDS + 0.5, "mask": IDS}, TEXT, "holds float64"),
        ({"ids": IDS, "mask": IDS[:2]}, TEXT, "axis 0 must be 3"),
        ({"x": X.astype(np.uint8)}, IMAGE, "after preprocessing"),
        ({"x": X.transpose(0, 2, 3, 1)}, IMAGE, "axis 1 must be 3"),
        ({"x": np.array([{}])}, IMAGE, "Python objects"),
    ],
)
def test_arrays_that_do_not_suit_the_model_name_their_file(arrays, inputs, message, tmp_path):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(GraphqError, match=rf"a\.npz.*{message}"):
        read(tmp_path, inputs)


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.png"])
@pytest.mark.parametrize("kept", [0, 20, -30])
def test_a_file_cut_short_is_named(name, kept, tmp_path):
    np.save(tmp_path / "a.npy", X)
    np.savez(tmp_path / "a.npz", X)
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:kept])
    with pytest.raises(GraphqError, match=name):
        read(tmp_path / name)


def test_an_image_is_normalised_into_the_models_layout(tmp_path):
    Image.fromarray(PIXELS).convert("RGBA").save(tmp_path / "a.PNG")
    images = Images(mean=(0.1, 0.2, 0.3), std=(0.5,), bgr=True)
    wanted = (PIXELS[None, ..., ::-1] / 255 - [0.1, 0.2, 0.3]) / 0.5
    (first,), (last,) = (
        read(tmp_path, [given("x", N, *s)], images) for s in ([3, 2, 4], [2, 4, 3])
    )
    np.testing.assert_allclose(last, wanted, atol=1e-6)
    np.testing.assert_array_equal(first, last.transpose(0, 3, 1, 2))
    assert read(tmp_path, [given("x", N, 1, H, W)], Images((7,), (0,), (1,)))[0].shape == (
        1,
        1,
        7,
        7,
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *((f"a.{suffix}", "RGB") for suffix in ("JPEG", "jfif", "jp2", "webp", "pnm", "TGA")),
        *(("a.png", mode) for mode in ("P", "LA", "I;16")),
        *(("a.tif", mode) for mode in ("CMYK", "YCbCr", "I;16", "I;16B")),
        *(("a.pgm", mode) for mode in ("L", "I")),
        ("a.gif", "P"),
    ],
)
def test_every_kind_of_image_gives_the_same_greys(name, mode, channels, tmp_path):
    greys = np.arange(40, 240, 25, np.uint8).reshape(2, 4)
    image, options = Image.fromarray(greys), {}
    if deep := {"I;16": "<u2", "I;16B": ">u2", "I": "i4"}.get(mode):
        image = Image.fromarray((greys.astype(int) * 257).astype(deep))
    if (name, mode) == ("a.png", "P"):
        options = {"transparency": bytes(range(256))}
    if name[2:] in ("JPEG", "jfif", "webp"):
        options = {"quality": 100}
    (image if deep else image.convert(mode)).save(tmp_path / name, **options)
    [found] = read(tmp_path, [given("x", N, channels, H, W)])
    np.testing.assert_allclose(found * 255, np.tile(greys, (1, channels, 1, 1)), atol=2.01)


@pytest.mark.parametrize("dtype", ["f4", "i4"])
def test_pixels_with_no_set_scale_are_refused(dtype, tmp_path):
    Image.fromarray(np.ones((2, 4), dtype)).save(tmp_path / "a.tif")
    with pytest.raises(GraphqError, match=r"a\.tif.*no set scale"):
        read(tmp_path)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("orientation", range(9))
def test_a_photo_is_turned_as_its_camera_says(name, orientation, tmp_path):
    stored = Image.fromarray(PIXELS)
    stored.getexif()[0x0112] = orientation
    stored.save(tmp_path / name, exif=stored.getexif())
    upright = np.asarray(ImageOps.exif_transpose(stored))
    [found] = read(tmp_path, images=Images(upright.shape[:2], (0,), (1,)))
    np.testing.assert_allclose(found[0] * 255, upright.transpose(2, 0, 1), atol=1e-4)


def test_a_photo_is_turned_though_another_tag_has_the_wrong_type(tmp_path):
    tags = struct.pack("<HHIIHHI4s", 0x0112, 3, 1, 6, 0x0128, 2, 2, b"2")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    Image.fromarray(np.rot90(PIXELS)).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_allclose(read(tmp_path)[0][0] * 255, PIXELS.transpose(2, 0, 1), atol=1e-4)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (Images((4,)), "need the --mean and --std"),
        (Images((), (0.5,), (0.5,)), "--size"),
        (Images((4,), (123.7, 116.3, 103.5), (58.4,)), "by 255"),
        (Images((4,), (0.5, 0.5), (0.5,)), "one for each of 3"),
        (Images((4,), (0.5,), (0.0,)), "above 0"),
    ],
)
def test_preprocessing_is_never_guessed(images, message, tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    with pytest.raises(GraphqError, match=message):
        read(tmp_path, IMAGE, images)
