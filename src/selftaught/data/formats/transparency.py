"""This module chooses what lies behind a transparent picture, so that its drawing stays visible."""

import math

from PIL import Image

from selftaught.data.formats.raster import Backdrop, Raster, full_scale

PALE = 240  # of 255: a pixel this bright is lost against white
MOSTLY = 0.75


def flattened(image: Image.Image, plain: bool) -> Image.Image:
    """Return a picture with transparency as it looks on its backdrop. A `plain` one is always shown on white."""
    image = image.convert("RGBA")
    backdrop: Backdrop = "white"
    if not plain:
        alpha = image.getchannel("A")
        if alpha.getextrema() == (255, 255):
            return image
        visible = image.convert("L").histogram(alpha)
        backdrop = _backdrop(sum(visible[PALE:]), sum(visible))
    if backdrop == "none":
        return image.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, backdrop), image)


def with_backdrop(raster: Raster) -> Raster:
    """Return the raster with the backdrop that its drawing needs."""
    if raster.alpha == "none":
        return raster
    stride = math.ceil(math.sqrt(raster.values[..., 0].size / 2**20))
    values = raster.values[::stride, ::stride]
    visible = values[values[..., -1] > 0]  # (pixels, bands and alpha)
    if not len(visible) and raster.values[..., -1].any():  # the sample has missed the drawing
        return raster
    white = visible[:, -1] if raster.alpha == "premultiplied" else full_scale(values)
    pale = visible[:, :-1].mean(1) >= PALE / 255 * white
    return raster._replace(backdrop=_backdrop(int(pale.sum()), len(visible)))


def _backdrop(pale: int, visible: int) -> Backdrop:
    if not visible:  # some programs leave the alpha channel at zero
        return "none"
    return "black" if pale > MOSTLY * visible else "white"
