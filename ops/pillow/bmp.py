"""Correct how Pillow opens BMP files with a grey palette."""

from PIL import ImageFile, ImagePalette

from .sample_format import read_header

_CORE_HEADER_BYTES = 12


def restore_palette(image: ImageFile.ImageFile) -> None:
    """Make an unloaded BMP image of mode "1" or "L" a palette image, unless it has that mode's bit depth.

    Pillow chooses these modes from the palette alone, and then unpacks or scales the indices incorrectly.
    """
    header = read_header(image, 30)
    bit_depth = header[24 if header[14] == _CORE_HEADER_BYTES else 28]
    if bit_depth == (1 if image.mode == "1" else 8):
        return
    greys = (0, 255) if image.mode == "1" else range(256)
    image._mode, image.palette = "P", ImagePalette.raw("RGB", bytes(grey for grey in greys for _ in "RGB"))
    [tile] = image.tile
    if isinstance(tile.args, tuple):
        image.tile = [tile._replace(args=("P" if bit_depth == 8 else f"P;{bit_depth}", *tile.args[1:]))]
