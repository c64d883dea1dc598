"""Image files as people save them, against Pillow."""

import io
import struct
import zlib

import numpy as np
import pytest
from conftest import tool
from PIL import Image, ImageDraw, ImageOps
from transformers.image_transforms import convert_to_rgb

ORIENTATION = 0x112


def drawing(width=101, height=67):
    """Gradients, sharp edges between colours, and every degree of transparency."""
    y, x = np.mgrid[:height, :width]
    planes = [x * 255 // width, y * 255 // height, (x + 2 * y) % 256, (x * 3 + y) % 256]
    image = Image.fromarray(np.stack(planes, -1).astype(np.uint8))
    pen = ImageDraw.Draw(image)
    pen.ellipse((7, 5, 40, 33), fill=(255, 0, 0, 255))
    pen.rectangle((55, 21, 90, 50), fill=(0, 40, 255, 0))
    return image


def saved(image, kind, mode=None, **options):
    file = io.BytesIO()
    (image.convert(mode) if mode else image).save(file, kind, **options)
    return file.getvalue()


def as_transformers_reads(file):
    return convert_to_rgb(ImageOps.exif_transpose(Image.open(io.BytesIO(file))), return_numpy=True)


def png_chunk(kind, content):
    checksum = struct.pack(">I", zlib.crc32(kind + content))
    return struct.pack(">I", len(content)) + kind + content + checksum


def png_of(width, height, rows):
    header = struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0)
    chunks = [(b"IHDR", header), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(png_chunk(*chunk) for chunk in chunks)


@pytest.fixture
def decode(built, tmp_path):
    """For each file's contents, its pixels or the message that refuses it."""

    def run(files):
        paths = [tmp_path / str(index) for index in range(len(files))]
        for path, file in zip(paths, files, strict=True):
            path.write_bytes(file)
        errors = built("image_driver")(*paths).stdout.splitlines()
        return [
            error or np.asarray(Image.open(f"{path}.ppm"))
            for path, error in zip(paths, errors, strict=True)
        ]

    return run


def check(decode, files, most=0, mean=0):
    for (name, file), pixels in zip(files.items(), decode(files.values()), strict=True):
        assert not isinstance(pixels, str), (name, pixels)
        expected = as_transformers_reads(file)
        assert pixels.shape == expected.shape, name
        errors = np.abs(pixels.astype(int) - expected)
        assert errors.max() <= most and errors.mean() <= mean, (name, errors.max(), errors.mean())


def by_ffmpeg(suffix, *options):
    codec = {"png": "png", "jpg": "mjpeg"}[suffix]
    arguments = ["-v", "error", "-i", "-", *options, "-c:v", codec, "-f", "image2pipe", "-"]
    return tool("ffmpeg")(*arguments, input=saved(drawing(), "PNG")).stdout


def test_lossless_files_are_exact(decode):
    image = drawing()
    frames = {"save_all": True, "append_images": [ImageOps.flip(image)]}
    sprite = Image.new("RGBA", (120, 90))
    sprite.paste(image.convert("RGB"), (10, 14))
    files = {mode: saved(image, "PNG", mode) for mode in ["1", "L", "LA", "P", "RGB", "RGBA"]}
    files |= {
        "four bits": saved(image.convert("RGB").quantize(16), "PNG", bits=4),
        "a clear colour": saved(image, "PNG", "RGB", transparency=(255, 0, 0)),
        "a clear grey": saved(image, "PNG", "L", transparency=76),
        "one pixel": saved(drawing(1, 1), "PNG"),
        "interlaced": by_ffmpeg("png", "-flags", "+ildct"),
        "48 bits": by_ffmpeg("png", "-pix_fmt", "rgb48be"),
        "64 bits": by_ffmpeg("png", "-pix_fmt", "rgba64be"),
        "APNG": saved(image, "PNG", **frames),
        "WebP": saved(image, "WEBP", lossless=True),
        "animated WebP": saved(image, "WEBP", lossless=True, **frames),
        "a frame within its canvas": saved(
            sprite, "WEBP", lossless=True, save_all=True, append_images=[ImageOps.flip(sprite)]
        ),
        "GIF": saved(image, "GIF", "RGB", comment="Drawn"),
        "GIF in plain order": saved(image, "GIF", "L", interlace=False),
        "animated, clear GIF": saved(image, "GIF", **frames),
    }
    plain = files["RGB"]
    files["faulty metadata"] = plain[:33] + png_chunk(b"iCCP", b"name\0\0no zlib") + plain[33:]
    check(decode, files)


def test_grey_of_16_bits_keeps_its_high_byte(decode):
    """Pillow would clip it to white."""
    levels = np.arange(60_000, dtype=np.uint16).reshape(200, 300)
    [pixels] = decode([saved(Image.fromarray(levels), "PNG")])
    assert (pixels == (levels >> 8)[..., None]).all()


def test_lossy_files_differ_only_by_rounding(decode):
    """JPEG lets a transform be off by 1 in each channel, and blue takes 2.8 times that."""
    files = {}
    for size in [(101, 67), (96, 64), (5, 1)]:
        image = drawing(*size)
        files |= {
            (size, sampling, progressive): saved(
                image, "JPEG", "RGB", subsampling=sampling, progressive=progressive
            )
            for sampling in ["4:4:4", "4:2:2", "4:2:0"]
            for progressive in [False, True]
        }
        files[size, "WebP"] = saved(image, "WEBP", "RGB")
        files[size, "WebP with alpha"] = saved(image, "WEBP")
    image = drawing()
    cmyk = Image.frombytes("CMYK", image.size, image.tobytes())
    files |= {
        "grey": saved(image, "JPEG", "L"),
        "RGB": saved(image, "JPEG", "RGB", keep_rgb=True),
        "CMYK": saved(cmyk, "JPEG"),
        "CMYK with no mark": saved(cmyk, "JPEG").replace(b"Adobe", b"Other"),
        "restarts": saved(image, "JPEG", "RGB", restart_marker_blocks=3),
        "a video follows": saved(image, "JPEG", "RGB") + b"\0\0\0\x18ftypmp42\xff\xd8",
        "another writer": by_ffmpeg("jpg", "-pix_fmt", "yuvj420p"),
        "animated WebP": saved(image, "WEBP", save_all=True, append_images=[ImageOps.flip(image)]),
    }
    check(decode, files, most=3, mean=0.6)


def test_cmyk_as_photoshop_writes_it(decode):
    """FFmpeg scales luma and chroma by the black before the matrix, and truncates each."""
    muted = drawing().convert("RGB").point(lambda level: 40 + level * 2 // 3).convert("YCbCr")
    planes = [*map(ImageOps.invert, muted.split()), drawing().getchannel("A")]
    file = saved(Image.merge("CMYK", planes), "JPEG", quality=95)
    file = file.replace(b"Adobe\0d\0\0\0\0\0", b"Adobe\0d\0\0\0\0\2")
    for names in [b"C\x11\0M\x11\0Y\x11\0K", b"C\0M\0Y\0K"]:
        file = file.replace(names, names.translate(bytes.maketrans(b"CMYK", b"\1\2\3\4")), 1)
    check(decode, {"YCCK": file}, most=6, mean=1.5)


def test_exif_turns_and_mirrors(decode):
    def turned(kind, mode, **options):
        for orientation in range(10):
            exif = Image.Exif()
            exif.endian = "<>"[orientation % 2]
            exif.update({0x10F: "A camera", ORIENTATION: orientation})
            yield (kind, orientation), saved(drawing(), kind, mode, exif=exif, **options)

    check(decode, dict([*turned("PNG", "RGBA"), *turned("WEBP", "RGBA", lossless=True)]))
    check(decode, dict(turned("JPEG", "RGB")), most=3, mean=0.6)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WebP", "GIF"])
def test_a_file_that_is_cut_off_is_refused(decode, kind):
    file = saved(drawing(), kind, "RGB")
    for error in decode([file[:length] for length in [14, 100, len(file) // 2, len(file) - 3]]):
        assert f"the file is a {kind} image that is cut off" in error


def test_damage_is_refused(decode):
    png, jpeg = saved(drawing(), "PNG"), saved(drawing(), "JPEG", "RGB")
    files = [
        png[:200] + bytes([png[200] ^ 1]) + png[201:],
        png_of(10, 10, bytes(11 * 9)),
        png_of(0, 10, b""),
        jpeg[:-400] + jpeg[-2:],
        jpeg[:2] + jpeg[-2:],
    ]
    for error in decode(files):
        assert error.startswith("the file is a damaged"), error


def test_too_many_pixels_are_refused_by_the_header(decode):
    jpeg, gif = saved(drawing(), "JPEG", "RGB"), saved(drawing(), "GIF")
    webp = saved(drawing(), "WEBP", "RGB")
    files = [
        png_of(9000, 8000, b""),
        jpeg.replace(struct.pack(">HH", 67, 101), struct.pack(">HH", 8000, 9000), 1),
        gif[:6] + struct.pack("<HH", 9000, 8000) + gif[10:],
        webp[:26] + struct.pack("<HH", 9000, 8000) + webp[30:],
    ]
    for error in decode(files):
        assert "has 9000 x 8000 pixels, and the limit is 67108864" in error
    assert "65535 on a side" in decode([png_of(1, 70_000, bytes(140_000))])[0]


def test_other_formats_are_refused_by_name(decode):
    files = {kind: saved(drawing(), kind, "RGB") for kind in ["AVIF", "BMP", "PDF", "TIFF"]}
    files |= {
        "HEIC": b"\0\0\0\x18ftypheic\0\0\0\0mif1heic",
        "SVG": b'<svg xmlns="http://www.w3.org/2000/svg"/>',
        "arithmetic": saved(drawing(), "JPEG", "RGB").replace(b"\xff\xc0", b"\xff\xc9", 1),
        "empty": b"",
        "unknown": b"A picture of a cat",
    }
    for kind, error in zip(files, decode(files.values()), strict=True):
        assert kind in error and "PNG" in error
