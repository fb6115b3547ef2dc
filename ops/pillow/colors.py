"""Convert an image of any mode to opaque 8-bit pixels."""

from functools import reduce

from PIL import Image, ImageChops

from . import png, tiff
from .errors import UnsupportedImageError
from .sample_format import SampleFormat, widen_to_int32

# Pillow converts these modes correctly only by way of another.
_INTERMEDIATE_MODES = {"La": "LA", "RGBa": "RGBA", "LAB": "RGB"}


def convert_colors(
    image: Image.Image, sample_format: SampleFormat, mode: str, background: tuple[int, ...] | None
) -> Image.Image:
    """Return `image` in `mode`, composited over `background`. The argument is loaded, but not modified."""
    _check_samples(image, sample_format, background)
    key_alpha = None if background is None else _compute_key_alpha(image, sample_format)
    image = _convert_to_8_bits(image, sample_format)
    if key_alpha is not None:
        image = image.convert("RGBA")
        image.putalpha(key_alpha)
    if image.has_transparency_data:
        is_alpha_undeclared = sample_format.extra_band == "undeclared" and "A" in image.getbands()
        image = convert_mode(image, "RGBA")
        if background is not None and sample_format.extra_band != "padding":
            image = _composite_image(image, background, is_alpha_undeclared)
    return convert_mode(image, mode)


def convert_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)


def _check_samples(
    image: Image.Image, sample_format: SampleFormat, background: tuple[int, ...] | None
) -> None:
    if sample_format.max_value is None:
        kind = "floats" if image.mode == "F" else "signed or 32-bit integers"
        raise UnsupportedImageError(
            f"its samples are {kind}, whose value range is unknown. Scale it to unsigned 8 or 16 bits, "
            "or pass its values to datasets.Arrays as float32"
        )
    has_color_bands = image.mode in ("RGB", "RGBA", "CMYK")
    if sample_format.extra_band == "data" and not (has_color_bands and background is None):
        alternative = ", or background=None to keep only its colours" if has_color_bands else ""
        raise UnsupportedImageError(
            f"it has {sample_format.band_count} bands, of which some are not grey, colour or alpha. "
            f"Pass its values to datasets.Arrays as float32{alternative}"
        )


def _convert_to_8_bits(image: Image.Image, sample_format: SampleFormat) -> Image.Image:
    image.load()
    if image.mode in _INTERMEDIATE_MODES:
        return image.convert(_INTERMEDIATE_MODES[image.mode])
    if image.mode.startswith("I"):
        # Pillow has already scaled a PPM file, whose mode is "I", to 16 bits.
        step = (65535 if image.mode == "I" else sample_format.max_value or 0) / 255
        image = widen_to_int32(image).point(lambda value: value / step + 0.5).convert("L")
        return ImageChops.invert(image) if sample_format.is_white_zero else image
    if image.mode in ("P", "PA") and (palette := tiff.get_8_bit_palette(getattr(image, "tag_v2", {}))):
        image = image.copy()
        image.putpalette(palette, "RGB;L")
    return image


def _compute_key_alpha(image: Image.Image, sample_format: SampleFormat) -> Image.Image | None:
    """Return the alpha channel that a colour key defines, comparing samples at their stored bit depth."""
    key, max_value = image.info.get("transparency"), sample_format.max_value or 255
    if image.mode == "RGB" and isinstance(key, tuple) and max(max_value, *key) > 255:
        key_bytes = [value >> 8 for value in key]
        low_bands: tuple[Image.Image, ...] = ()
        if max_value > 255:
            low_bands = png.decode_low_bytes(image).split()
            key_bytes += [value & 255 for value in key]
        bands = image.split() + low_bands
    elif image.mode.startswith("I;16") and isinstance(key, int):
        bands = Image.frombytes("RGBA", image.size, widen_to_int32(image).tobytes()).split()[:2]
        key_bytes = [key & 255, key >> 8]
    elif image.mode in ("1", "L") and isinstance(key, int):
        # Pillow scales samples of fewer than 8 bits, but only its recent versions scale the key.
        bands, key_bytes = (image.convert("L"),), [key * 255 // max_value if key <= max_value else key]
    else:
        return None
    differences = (
        band.point([255 * (value != key_byte) for value in range(256)])
        for band, key_byte in zip(bands, key_bytes, strict=False)
    )
    return reduce(ImageChops.lighter, differences)


def _composite_image(
    image: Image.Image, background: tuple[int, ...], is_alpha_undeclared: bool
) -> Image.Image:
    alpha = image.getchannel("A")
    if alpha.getextrema() == (255, 255):
        return image
    if is_alpha_undeclared and {value for _, value in alpha.getcolors() or ()} != {0, 255}:
        raise UnsupportedImageError(
            "its last channel is not declared to be alpha, and may be another band, such as infrared. "
            "Pass background=None to drop it. To composite it, use datasets.Arrays(alpha=True), "
            "a PIL image of mode RGBA, or a PNG file"
        )
    return Image.alpha_composite(Image.new("RGBA", image.size, background), image)
