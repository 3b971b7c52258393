"""The table of file formats."""

from collections.abc import Callable
from typing import NamedTuple

from persist.files.decoding.reader import ParticleReader
from persist.files.formats import (
    aedat2,
    aedat4,
    gzip_text,
    hdf5,
    nmnist,
    npy,
    npz,
    parquet,
    prophesee_dat,
    prophesee_raw,
    ros_bag,
    t3pa,
    text,
    tpx3,
)
from persist.files.input_file import InputFile


class FileFormat(NamedTuple):
    name: str  # completes "the file is"
    matches: Callable[[InputFile], bool]
    reader: type[ParticleReader] | None = None  # None for a format that is recognized but not supported
    suffixes: tuple[str, ...] = ()  # a file with one of these is never read as text
    hint: str = "export it as .npy or CSV"  # for a format that is not supported


def _match_magic(*magics: bytes) -> Callable[[InputFile], bool]:
    return lambda file: file.prefix.startswith(magics)


NPY = FileFormat("a .npy file", npy.is_npy, npy.NpyReader)
TEXT = FileFormat("text", lambda file: not file.is_binary, text.TextReader)
_UNKNOWN = FileFormat("a binary file of an unknown kind", lambda file: True)

# The first format that matches is used.
FORMATS = (
    NPY,
    FileFormat("a .npz archive", npz.is_npz, npz.NpzReader, (".npz",)),
    FileFormat("an HDF5 file", _match_magic(hdf5.MAGIC), hdf5.Hdf5Reader, (".h5", ".hdf5")),
    FileFormat("a Parquet file", _match_magic(parquet.MAGIC), parquet.ParquetReader, (".parquet",)),
    FileFormat("a gzip archive", _match_magic(gzip_text.MAGIC), gzip_text.GzipTextReader),
    FileFormat("an AEDAT 4 recording", _match_magic(aedat4.MAGIC), aedat4.Aedat4Reader, (".aedat4",)),
    FileFormat("an AEDAT 2.0 recording", _match_magic(aedat2.MAGIC), aedat2.Aedat2Reader, (".aedat",)),
    FileFormat("a ROS 1 bag", _match_magic(ros_bag.ROS1_MAGIC), ros_bag.RosBagReader, (".bag",)),
    FileFormat("an MCAP file", _match_magic(ros_bag.MCAP_MAGIC), ros_bag.RosBagReader, (".mcap",)),
    FileFormat("a ROS 2 bag", ros_bag.is_ros2_bag, ros_bag.RosBagReader, (".db3",)),
    FileFormat("a Timepix3 .tpx3 file", _match_magic(tpx3.MAGIC), tpx3.Tpx3Reader, (".tpx3",)),
    FileFormat("a Timepix3 .t3pa file", t3pa.is_t3pa, t3pa.T3paReader, (".t3pa",)),
    FileFormat("an N-MNIST recording", nmnist.is_nmnist, nmnist.NmnistReader),
    FileFormat("a PDF document", _match_magic(b"%PDF-")),
    FileFormat("a Prophesee RAW recording", prophesee_raw.is_prophesee_raw, prophesee_raw.PropheseeRawReader),
    FileFormat("a Prophesee DAT recording", prophesee_dat.is_prophesee_dat, prophesee_dat.PropheseeDatReader),
    FileFormat(
        "an AEDAT 1 or 3 recording", _match_magic(b"#!AER-DAT1", b"#!AER-DAT3"), hint="convert it to AEDAT 4"
    ),
    FileFormat(
        "an Event Stream (.es) recording", _match_magic(b"Event Stream"), hint="convert it with faery"
    ),
    FileFormat(
        "an Advacam binary file", lambda file: file.suffix in (".t3p", ".t3r"), hint="export it as .t3pa"
    ),
    FileFormat("a MATLAB file", _match_magic(b"MATLAB 5.0 MAT", b"MATLAB 7.3 MAT")),
    FileFormat("an Arrow or Feather file", _match_magic(b"ARROW1"), hint="save it as Parquet"),
    FileFormat("an SQLite database", _match_magic(b"SQLite format 3")),
    FileFormat("a ROOT file", _match_magic(b"root\0")),
    FileFormat("a Python pickle", _match_magic(b"\x80\x02", b"\x80\x03", b"\x80\x04\x95", b"\x80\x05\x95")),
    FileFormat("a PNG or JPEG image", _match_magic(b"\x89PNG", b"\xff\xd8\xff")),
    FileFormat("an Excel workbook", _match_magic(b"\xd0\xcf\x11\xe0"), hint="save it as CSV"),
    FileFormat(
        "a zip archive (.zip or .xlsx)", _match_magic(*npz.ZIP_MAGICS), hint="unpack it, or save it as CSV"
    ),
    FileFormat(
        "a bzip2, xz, Zstandard or 7z archive",
        _match_magic(b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"7z\xbc\xaf"),
        hint="unpack it first",
    ),
)

# These suffixes are also used for text, but a file that has one and no content was not written completely.
_AMBIGUOUS_SUFFIXES = (".raw", ".dat", ".bin", ".gz")
_MIN_TEXT_BYTES = len("1 2 3")


def identify_format(file: InputFile) -> FileFormat:
    for file_format in FORMATS:
        if file_format.matches(file):
            return file_format
    expected = next((file_format for file_format in FORMATS if file.suffix in file_format.suffixes), None)
    is_too_short = file.size is not None and file.size < _MIN_TEXT_BYTES
    if is_too_short and (expected or file.suffix in _AMBIGUOUS_SUFFIXES):
        raise file.make_error(f"is empty or cut short, with {file.size} bytes; record or copy it again")
    if expected:
        raise file.make_error(f"does not start like {expected.name}; copy it again, or correct its suffix")
    return TEXT if TEXT.matches(file) else _UNKNOWN
