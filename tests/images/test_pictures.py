import base64
import io

import numpy as np
import pytest
from PIL import Image

from quantkit.errors import ArgumentError, StorageError
from quantkit.vision import pictures
from quantkit.vision.pictures import read_picture
from tests.images.checkpoints import noise


def saved(image, kind="PNG", **options):
    image.save(stream := io.BytesIO(), kind, **options)
    return stream.getvalue()


def pixels(source, **options):
    return np.asarray(read_picture(source, "it", **options))


def test_every_form_gives_the_same_pixels(tmp_path):
    data = saved(picture := noise(20, 12))
    (path := tmp_path / "a b.jpg").write_bytes(data)
    urls = [
        "data:image/png;base64," + base64.b64encode(data).decode(),
        "DATA:image/jpeg;BASE64," + base64.encodebytes(data).decode(),
        "data:;base64," + base64.urlsafe_b64encode(data).decode().rstrip("="),
    ]
    others = [saved(picture, "BMP"), saved(picture, "WEBP", lossless=True)]
    for source in (picture, data, path, str(path), *urls, *others):
        np.testing.assert_array_equal(pixels(source, paths=True), picture)


def test_a_photo_is_turned_upright():
    picture, exif = noise(20, 12), Image.Exif()
    exif[0x0112] = 6  # the camera was turned left
    np.testing.assert_array_equal(pixels(saved(picture, exif=exif)), np.rot90(picture, -1))


@pytest.mark.parametrize(
    ("image", "options", "want"),
    [
        (Image.new("RGBA", (2, 2), (0, 0, 255, 51)), {}, (204, 204, 255)),
        (Image.new("LA", (2, 2), (0, 0)), {}, (255, 255, 255)),
        (Image.new("P", (2, 2), (9, 8, 7)), {"kind": "GIF"}, (9, 8, 7)),
        (Image.new("P", (2, 2), (9, 8, 7)), {"transparency": 0}, (255, 255, 255)),
        (Image.new("L", (2, 2), 77), {}, (77, 77, 77)),
        (Image.new("1", (2, 2), 1), {}, (255, 255, 255)),
        (Image.new("I;16", (2, 2), 0x4040), {}, (64, 64, 64)),
        (Image.new("CMYK", (2, 2), (255, 0, 0, 0)), {"kind": "JPEG"}, (0, 255, 255)),
    ],
)
def test_other_modes_become_rgb_on_white(image, options, want):
    assert tuple(pixels(saved(image, **options))[0, 0]) == want


def test_refusals(tmp_path, monkeypatch):
    (path := tmp_path / "a.png").write_bytes(data := saved(noise(40, 40)))
    for source, cause in [
        (saved(noise(4, 4), "TIFF"), "not a JPEG"),
        (b"", "not a JPEG"),
        (data[:200], "damaged"),
        ("data:image/png;base64,A", "base64"),
        (str(path), "no address is fetched"),
        (path, "no address is fetched"),
        (None, "does not hold an image"),
        (Image.new("RGB", (0, 0)), "1 to"),
    ]:
        with pytest.raises(ArgumentError, match=cause):
            pixels(source)
    with pytest.raises(ArgumentError, match="no address is fetched"):
        pixels(path.as_uri(), paths=True)
    with pytest.raises(StorageError, match="Cannot read"):
        pixels(tmp_path / "absent.png", paths=True)
    monkeypatch.setattr(pictures, "MAX_PIXELS", 1599)
    with pytest.raises(ArgumentError, match="1,599 pixels"):
        pixels(data[:200])  # from its header alone
    monkeypatch.setattr(pictures, "MAX_BYTES", 100)
    with pytest.raises(ArgumentError, match="MiB"):
        pixels(path, paths=True)
