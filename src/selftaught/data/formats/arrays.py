"""This module reads NumPy and DICOM files. A DICOM's frames become bands, as a TIFF's pages do."""

from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from selftaught.data.formats.raster import Header, Raster, need_reader, scale_of


def npy_header(path: Path) -> Header:
    """Return the header of a `.npy` file without reading its values."""
    return _array_header(_mapped(path))


def read_npy(path: Path, limit: int) -> Raster:
    """Map a `.npy` file of at most `limit` values."""
    values = _mapped(path)
    _array_header(values).within(limit)
    return Raster(values * np.uint8(255) if values.dtype == bool else values)


def _array_header(values: np.ndarray) -> Header:
    return Header(values.shape[:2], values.shape[2], values.dtype not in (np.uint8, bool))


def _mapped(path: Path) -> np.ndarray:
    """The bands are on the first or the last axis, whichever is shorter."""
    values = np.load(path, mmap_mode="r", allow_pickle=False)
    if values.ndim not in (2, 3) or values.dtype.kind not in "buif" or not values.size:
        raise ValueError(f"it holds {values.dtype} in the shape {values.shape}; save each image's numbers on their own")
    bands_first = values.ndim == 3 and values.shape[0] < values.shape[2]
    return np.moveaxis(values, 0, 2) if bands_first else np.atleast_3d(values)


def dicom_header(source: BinaryIO) -> Header:
    """Return the header of a DICOM file without reading its pixels."""
    return _dicom_header(_dataset(source, stop_before_pixels=True))


def read_dicom(source: BinaryIO, limit: int, plain: bool) -> Raster:
    """Read a DICOM file in the modality's own units, such as Hounsfield's, with larger values brighter.

    A `plain` reading knows only the classic rescale, and not that of enhanced files or of doses.
    """
    file = _dataset(source)
    _dicom_header(file).within(limit)
    from pydicom import pixels

    _decompress(file)
    values = file.pixel_array
    if file.PhotometricInterpretation == "PALETTE COLOR":
        values = pixels.apply_color_lut(values, file)
        values = (values >> 8 * (values.itemsize - 1)).astype(np.uint8)
    if file.PhotometricInterpretation == "MONOCHROME1":  # zero is white
        values = ~values if file.PixelRepresentation else 2**file.BitsStored - 1 - values
    if file.BitsAllocated == 1:
        values = values * np.uint8(255)
    if _rescaled(file):
        values = pixels.apply_modality_lut(values, file).astype(np.float32)
    frames = values.reshape(_frames(file), file.Rows, file.Columns, -1)  # (frames, H, W, samples)
    return Raster(np.concatenate(list(frames), axis=2), scale=None if plain else _scale(file))


def _dataset(source: BinaryIO, stop_before_pixels: bool = False) -> Any:
    need_reader("pydicom", "DICOM")
    import pydicom

    file = pydicom.dcmread(source, stop_before_pixels=stop_before_pixels, force=True)
    if "TransferSyntaxUID" not in file.file_meta:  # without a preamble; the pixels are plain and little-endian
        file.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
    return file


def _dicom_header(file: Any) -> Header:
    if "Rows" not in file:
        raise ValueError("it has no picture")
    grey, palette = (file.PhotometricInterpretation.startswith(name) for name in ("MONOCHROME", "PALETTE"))
    deep = (file.BitsAllocated > 8 and not palette) or bool(file.get("PixelRepresentation")) or _rescaled(file)
    return Header(
        (file.Rows, file.Columns), (1 if grey else 3) * _frames(file), deep, measured=_scale(file) is not None
    )


def _decompress(file: Any) -> None:
    """Archives keep scans as lossless, 12-bit or LS JPEG, for which pydicom would need further packages."""
    import imagecodecs
    from pydicom import encaps, uid

    syntax = file.file_meta.TransferSyntaxUID
    if syntax in uid.JPEGLSTransferSyntaxes:
        codec: Any = imagecodecs.jpegls_decode
    elif syntax in (uid.JPEGLossless, uid.JPEGLosslessSV1) or (syntax == uid.JPEGExtended12Bit and file.BitsStored > 8):
        # pydicom converts the colours afterwards, as the file's tags say.
        space = "RGB" if file.SamplesPerPixel == 3 else None
        codec = partial(imagecodecs.jpeg8_decode, colorspace=space, outcolorspace=space)
    else:
        return
    encoded = encaps.generate_frames(file.PixelData, number_of_frames=_frames(file))
    frames = np.stack([codec(frame) for frame in encoded])
    file.PixelData = frames.astype(f"<u{file.BitsAllocated // 8}").tobytes()
    file.PlanarConfiguration = 0
    file.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian


def _frames(file: Any) -> int:
    return int(file.get("NumberOfFrames") or 1)


def _scale(file: Any) -> np.ndarray | None:
    """Return each frame's rescale, which enhanced files keep in functional groups: the frame's own, or the shared."""
    if _rescaled(file) or not file.PhotometricInterpretation.startswith("MONOCHROME"):
        return None
    shared = list(file.get("SharedFunctionalGroupsSequence") or ())
    own = list(file.get("PerFrameFunctionalGroupsSequence") or ())
    factors, offsets = [], []
    for frame in range(_frames(file)):
        groups = own[frame : frame + 1] + shared
        lines = [line for group in groups for line in group.get("PixelValueTransformationSequence") or ()]
        line = lines[0] if lines else file
        factors.append(float(line.get("RescaleSlope") or file.get("DoseGridScaling") or 1))
        offsets.append(float(line.get("RescaleIntercept") or 0))
    return scale_of(factors, offsets)


def _rescaled(file: Any) -> bool:
    line = file.get("RescaleSlope"), file.get("RescaleIntercept")  # scanners also leave them empty
    return (None not in line and line != (1, 0)) or "ModalityLUTSequence" in file
