"""NumPy's and DICOM's files. A DICOM's frames become bands, as a TIFF's pages do."""

from pathlib import Path
from typing import Any

import numpy as np

from selftaught.data.raster import Header, Raster, need_reader


def npy_header(path: Path) -> Header:
    values = read_npy(path).values
    return Header(values.shape[:2], values.shape[2], values.dtype != np.uint8)


def read_npy(path: Path) -> Raster:
    """The bands are on the first or the last axis, whichever is shorter."""
    values = np.load(path, mmap_mode="r", allow_pickle=False)
    if values.ndim not in (2, 3) or values.dtype.kind not in "buif" or not values.size:
        raise ValueError(f"it holds {values.dtype} in the shape {values.shape}; save each image's numbers on their own")
    return Raster(
        np.moveaxis(values, 0, 2) if values.ndim == 3 and values.shape[0] < values.shape[2] else np.atleast_3d(values)
    )


def dicom_header(path: Path) -> Header:
    need_reader("pydicom", "DICOM")
    import pydicom

    file = pydicom.dcmread(path, stop_before_pixels=True)
    if "Rows" not in file:
        raise ValueError("it has no picture")
    colour = not file.PhotometricInterpretation.startswith("MONOCHROME")
    bands = (3 if colour else 1) * int(file.get("NumberOfFrames") or 1)
    return Header((file.Rows, file.Columns), bands, file.BitsAllocated > 8 or _rescaled(file))


def read_dicom(path: Path) -> Raster:
    """In the modality's own units, such as Hounsfield's, with larger values brighter."""
    import pydicom
    from pydicom import pixels

    file = pydicom.dcmread(path)
    values = file.pixel_array
    if file.PhotometricInterpretation == "PALETTE COLOR":
        values = pixels.apply_color_lut(values, file)
        values = (values >> 8 * (values.itemsize - 1)).astype(np.uint8)
    if file.PhotometricInterpretation == "MONOCHROME1":  # zero is white
        values = ~values if file.PixelRepresentation else 2**file.BitsStored - 1 - values
    if _rescaled(file):
        values = pixels.apply_modality_lut(values, file).astype(np.float32)
    frames = values.reshape(int(file.get("NumberOfFrames") or 1), file.Rows, file.Columns, -1)
    return Raster(np.concatenate(list(frames), axis=2))


def _rescaled(file: Any) -> bool:
    return (file.get("RescaleSlope", 1), file.get("RescaleIntercept", 0)) != (1, 0) or "ModalityLUTSequence" in file
