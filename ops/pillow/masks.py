"""Extract a segmentation mask's class indices."""

from PIL import Image, ImageChops

from . import metadata, tiff
from .errors import UnsupportedImageError
from .sample_format import SampleFormat, read_header, widen_to_int32

MAX_MASK_VALUE = 1 << 24  # masks travel as float32

_LOSSLESS_FORMATS = {"PNG", "BMP", "DIB", "GIF", "PPM", "TGA", "PCX", "QOI"}
_LOSSY_TIFF_COMPRESSIONS = {"jpeg", "tiff_jpeg", "webp", "tiff_sgilog", "tiff_sgilog24"}


def extract_classes(mask: Image.Image, sample_format: SampleFormat) -> Image.Image:
    """Return the stored values of a mask that is not yet loaded, as an image of mode "L", "P" or "I"."""
    if problem := _find_format_problem(mask, sample_format):
        raise _create_error(problem)
    mask.load()
    if mask.mode == "P":
        if mask.format == "GIF" and _has_renumbered_greys(mask):
            raise _create_error("it is a grey GIF file whose palette indices differ from its grey values")
        return mask
    if mask.mode.startswith("I"):
        return _extract_wide_classes(mask, sample_format)
    classes = mask.convert("L") if mask.mode in ("1", "L") else _select_class_band(mask, sample_format)
    if sample_format.is_signed:
        return classes.point([*range(128), *range(-128, 0)], "I")
    max_value = sample_format.max_value or 255
    if max_value == 255:
        return classes
    return classes.point([round(value * max_value / 255) for value in range(256)])


def _create_error(problem: str) -> UnsupportedImageError:
    return UnsupportedImageError(f"{problem}. Save the class indices as a grey or a palette PNG")


def _find_format_problem(mask: Image.Image, sample_format: SampleFormat) -> str | None:
    if lossy_format := _describe_lossy_format(mask):
        return f"it is {lossy_format}, which may not preserve a mask's values"
    if mask.mode == "F":
        return "it holds floats, not class indices"
    has_second_page = mask.format == "TIFF" and tiff.has_second_page(mask.fp)  # type: ignore[attr-defined]
    if sample_format.extra_band == "data" or has_second_page:
        return "it has several bands or pages, so no single one holds its classes"
    if sample_format.is_white_zero and not mask.mode.startswith("I"):
        return "it is a WhiteIsZero TIFF file, whose values some programs invert and others do not"
    if len(mask.getbands()) > 1 and sample_format.max_value != 255:
        return "it has several channels that are not 8-bit, and Pillow rescales their values"
    return None


def _describe_lossy_format(mask: Image.Image) -> str | None:
    match mask.format:
        case "TIFF":
            compression = mask.info["compression"]
            description = f"a TIFF file with {compression.removeprefix('tiff_').upper()} compression"
            return description if compression in _LOSSY_TIFF_COMPRESSIONS else None
        case "WEBP":
            return None if metadata.is_lossless_webp(read_header(mask, -1)) else "a lossy WebP file"
        case "JPEG" | "MPO":
            return "a JPEG file"
    return None if mask.format in _LOSSLESS_FORMATS else f"in the {mask.format} format"


def _has_renumbered_greys(mask: Image.Image) -> bool:
    """GIF has no grey mode, so encoders number the grey values that occur. Black and white are 0 and 1."""
    palette = mask.getpalette() or []
    colors = {
        index: palette[3 * index : 3 * index + 3] for index, count in enumerate(mask.histogram()) if count
    }
    if any(len(set(color)) != 1 for color in colors.values()):
        return False
    return any(color[0] not in (index, 0, 255) for index, color in colors.items())


def _extract_wide_classes(mask: Image.Image, sample_format: SampleFormat) -> Image.Image:
    classes = widen_to_int32(mask)
    if mask.mode == "I" and (max_value := sample_format.max_value):  # Pillow scales a PPM file to 16 bits.
        classes = classes.point(lambda value: value * (max_value / 65535) + 0.5)
    lowest, highest = classes.getextrema()
    # Pillow reads unsigned 32-bit samples as signed.
    if highest > MAX_MASK_VALUE or lowest < -MAX_MASK_VALUE * sample_format.is_signed:  # type: ignore[operator]
        raise UnsupportedImageError(f"it has values beyond {MAX_MASK_VALUE:,}")
    return classes


def _select_class_band(mask: Image.Image, sample_format: SampleFormat) -> Image.Image:
    """Return the first band, if no other band holds information that the first lacks."""
    if mask.mode not in ("LA", "PA", "RGB", "RGBA"):
        raise _create_error(f"it holds {mask.mode} colours, not class indices")
    bands = [Image.frombytes("L", mask.size, band.tobytes()) for band in mask.split()]
    alpha = bands.pop() if mask.mode.endswith("A") else None
    classes, *others = bands
    if any(ImageChops.difference(classes, other).getbbox() for other in others):
        raise _create_error("it holds colours, not class indices")
    if alpha is not None and sample_format.extra_band != "padding":
        class_count = len(classes.getcolors() or ())
        if Image.merge("RGB", (classes, alpha, alpha)).getcolors(class_count) is None:
            raise _create_error("its alpha channel distinguishes pixels that its other channels do not")
    return classes
