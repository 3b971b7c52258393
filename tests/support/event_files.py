"""Generates events, writes them in each supported format, and reads them back."""

import gzip
import struct

import numpy as np

from persist.files import open_particles

EVENT_DTYPE = np.dtype([("x", "u2"), ("y", "u2"), ("t", "i8"), ("p", "i1")])
SENSOR = (240, 180)
EVT2_HEADER = b"% evt 2.0\n% geometry 240x180\n% end\n"
EVT3_HEADER = b"% evt 3.0\n% format EVT3;height=180;width=240\n% end\n"
DAT_HEADER = b"% Data file containing CD events.\n% Version 2\n% Height 180\n% Width 240\n"
AEDAT2_HEADER = b"#!AER-DAT2.0\r\n# AEChip: eu.seebetter.ini.chips.davis.DAVIS240C\r\n"
ROS_ARRAY_TYPE = "dvs_msgs/msg/EventArray"
ROS_PACKET_TYPE = "event_camera_msgs/msg/EventPacket"
_ROS_DEFINITIONS = {
    "dvs_msgs/msg/Event": "uint16 x\nuint16 y\nbuiltin_interfaces/Time ts\nbool polarity",
    ROS_ARRAY_TYPE: "std_msgs/Header header\nuint32 height\nuint32 width\ndvs_msgs/Event[] events",
    ROS_PACKET_TYPE: "std_msgs/Header header\nuint32 height\nuint32 width\nuint64 seq\nuint64 time_base\n"
    "string encoding\nbool is_bigendian\nuint8[] events",
}


def make_events(count=200, start_time=10, max_step=50, seed=0, sensor=SENSOR):
    rng = np.random.default_rng(seed)
    events = np.empty(count, EVENT_DTYPE)
    events["x"] = rng.integers(0, sensor[0], count)
    events["y"] = rng.integers(0, sensor[1], count)
    steps = rng.integers(0, max_step + 1, count)
    steps[:1] = 0
    events["t"] = start_time + np.cumsum(steps)
    events["p"] = rng.integers(0, 2, count)
    return events


def read_rows(path, **options):
    """Returns the closed `ParticleFile` and its rows as tuples."""
    with open_particles(path, **options) as file:
        return file, [row for batch in file for row in batch.tolist()]


def get_columns(events):
    return tuple(events[name].astype(np.int64) for name in "xytp")


def _interleave_words(columns, dtype, always_written):
    """Writes each row's words in order. A state word is omitted where it repeats the previous row's."""
    words = np.column_stack(columns)
    is_written = np.ones(words.shape, bool)
    is_written[1:] = (words[1:] != words[:-1]) | always_written
    return words[is_written].astype(dtype).tobytes()


def encode_evt2(events, repeat_time_high=False):
    x, y, t, p = get_columns(events)
    columns = [0x8 << 28 | t >> 6 & 0xFFF_FFFF, p << 28 | (t & 63) << 22 | x << 11 | y]
    return _interleave_words(columns, "<u4", [repeat_time_high, True])


def encode_evt3(events):
    x, y, t, p = get_columns(events)
    # The whole time is compared, so that the time-low word follows each time-high word.
    columns = [0x8000 | t >> 12 & 0xFFF, t >> 12 << 16 | 0x6000 | t & 0xFFF, y, 0x2000 | p << 11 | x]
    return _interleave_words(columns, "<u2", [False, False, False, True])


def encode_dat(events, version=2, event_type=12):
    x, y, t, p = get_columns(events)
    address = p << 28 | y << 14 | x if version == 2 else p << 17 | y << 9 | x
    return bytes([event_type, 8]) + np.column_stack([t, address]).astype("<u4").tobytes()


def encode_aedat2(events, sensor=SENSOR):
    x, y, t, p = get_columns(events)
    address = (sensor[1] - 1 - y) << 22 | (sensor[0] - 1 - x) << 12 | p << 11
    return np.column_stack([address, t]).astype(">u4").tobytes()


def encode_nmnist(events):
    x, y, t, p = get_columns(events)
    return np.column_stack([x, y, p << 7 | t >> 16, t >> 8, t]).astype("u1").tobytes()


def encode_aedat4(cameras, compress=bytes, compression=0, packet_length=50, is_closed=True):
    """`cameras` maps names to events. As in some real recordings, the closing table has no entries."""
    nodes = "".join(
        f'<node name="{index}" path="/outInfo/{index}/"><attr key="typeIdentifier" type="string">EVTS</attr>'
        '<attr key="originalOutputName" type="string">events</attr>'
        f'<node name="info" path="/outInfo/{index}/info/"><attr key="sizeX" type="int">240</attr>'
        f'<attr key="sizeY" type="int">180</attr><attr key="source" type="string">{name}</attr></node></node>'
        for index, name in enumerate(cameras)
    )
    description = f'<dv version="2.0"><node name="outInfo" path="/outInfo/">{nodes}</node></dv>'.encode()

    def encode_vector(identifier, count, content):
        table = struct.pack("<I4s2xHHHiII", 16, identifier, 6, 8, 4, 6, 4, count) + content
        return compress(struct.pack("<I", len(table)) + table)

    packets = bytearray()
    for start in range(0, max(map(len, cameras.values())), packet_length):
        for index, events in enumerate(cameras.values()):
            x, y, t, p = get_columns(events[start : start + packet_length])
            content = np.column_stack([t, p << 32 | y << 16 | x]).astype("<i8").tobytes()
            packet = encode_vector(b"EVTS", len(t), content)
            packets += struct.pack("<ii", index, len(packet)) + packet
    header_size = 48 + len(description) + 1
    table_offset = 18 + header_size + len(packets) if is_closed else -1
    header = struct.pack("<I4s6x5H", 24, b"IOHE", 10, 20, 4, 12, 8)
    header += struct.pack("<iiIqI", 10, compression, 12, table_offset, len(description)) + description + b"\0"
    table = encode_vector(b"FTAB", 0, b"") if is_closed else b""
    return b"#!AER-DAT4.0\r\n" + struct.pack("<I", header_size) + header + packets + table


def encode_tpx3_hits(x, y, toa, fine_toa, tot):
    """Returns one packet for each hit. `toa` is in ticks of 25 ns, and wraps after 30 bits."""
    address = x // 2 << 9 | y // 4 << 3 | x % 2 << 2 | y % 4
    fields = address << 44 | toa % 2**14 << 30 | tot << 20 | fine_toa << 16 | toa >> 14 & 0xFFFF
    return np.asarray(fields).astype(np.uint64) | np.uint64(0xB << 60)


def encode_tpx3_chunks(packets, chip=0, chunk_length=50):
    packets = np.asarray(packets, "<u8")
    chunks = (packets[start : start + chunk_length] for start in range(0, len(packets), chunk_length))
    return b"".join(
        struct.pack("<4sBBH", b"TPX3", chip, 0, chunk.nbytes) + chunk.tobytes() for chunk in chunks
    )


def format_t3pa(rows):
    """`rows` hold the matrix index, ToA, ToT, FToA and Overflow."""
    lines = ("\t".join(map(str, (index, *row))) + "\n" for index, row in enumerate(rows))
    return "Index\tMatrix Index\tToA\tToT\tFToA\tOverflow\n" + "".join(lines)


def format_csv(events):
    return "x,y,t,p\n" + "".join(f"{x},{y},{t},{p}\n" for x, y, t, p in events.tolist())


def create_ros_typestore(is_ros1):
    from rosbags.typesys import Stores, get_types_from_msg, get_typestore

    store = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.LATEST)
    for name, definition in _ROS_DEFINITIONS.items():
        store.register(get_types_from_msg(definition, name))
    return store


def write_ros_bag(path, topics, storage="bag", compression=None, frame_id="camera", encoding="evt3"):
    """`topics` maps each name to its messages: arrays of events in microseconds, or bytes of EVT3.

    `storage` is "bag" for ROS 1, or "mcap" or "sqlite3" for a ROS 2 directory.
    """
    from rosbags import rosbag1, rosbag2

    is_ros1 = storage == "bag"
    store = create_ros_typestore(is_ros1)
    time_type = store.types["builtin_interfaces/msg/Time"]
    event_type = store.types["dvs_msgs/msg/Event"]
    header = store.types["std_msgs/msg/Header"](*([7] if is_ros1 else []), time_type(1, 2), frame_id)
    if is_ros1:
        writer = rosbag1.Writer(path)
        if compression:
            writer.set_compression(writer.CompressionFormat[compression])
    else:
        writer = rosbag2.Writer(path, version=9, storage_plugin=rosbag2.StoragePlugin[storage.upper()])
        if compression:
            writer.set_compression(rosbag2.CompressionMode[compression], rosbag2.CompressionFormat.ZSTD)
    serialize = store.serialize_ros1 if is_ros1 else store.serialize_cdr
    with writer:
        for topic, messages in topics.items():
            message_type = ROS_PACKET_TYPE if isinstance(messages[0], bytes) else ROS_ARRAY_TYPE
            connection = writer.add_connection(topic, message_type, typestore=store)
            for index, content in enumerate(messages):
                if message_type == ROS_PACKET_TYPE:
                    fields = [index, 0, encoding, False, np.frombuffer(content, np.uint8)]
                else:
                    rows = content.tolist()
                    fields = [
                        [event_type(x, y, time_type(*divmod(t * 1000, 10**9)), p) for x, y, t, p in rows]
                    ]
                message = store.types[message_type](header, SENSOR[1], SENSOR[0], *fields)
                writer.write(connection, index + 1, serialize(message, message_type))
    return path


def split_evenly(content, length):
    return [content[start : start + length] for start in range(0, len(content), length)]


def write_dsec(path, events, time_offset=0, **dataset_options):
    import h5py

    with h5py.File(path, "w") as root:
        columns = {name: events[name] for name in "xyp"} | {"t": (events["t"] - time_offset).astype("u4")}
        for name, values in columns.items():
            root.create_dataset(f"events/{name}", data=values, **dataset_options)
        root["t_offset"] = np.int64(time_offset)


def write_parquet(path, events, **options):
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.table({name: events[name] for name in events.dtype.names}), path, **options)


def _write_tpx3(path, events):
    x, y, t, _ = get_columns(events)
    path.write_bytes(encode_tpx3_chunks(encode_tpx3_hits(x, y, t * 40, 0, 9), chunk_length=4000))


def _write_t3pa(path, events):
    path.write_text(format_t3pa((y * 256 + x, t * 40, 9, 0, 0) for x, y, t, _ in events.tolist()))


def _write_aedat4(path, events):
    import cramjam

    path.write_bytes(
        encode_aedat4({"camera": events}, lambda data: bytes(cramjam.lz4.compress(data)), 1, 5000)
    )


def _write_blosc_dsec(path, events):
    import hdf5plugin

    write_dsec(path, events, chunks=(min(len(events), 40_000),), **hdf5plugin.Blosc(cname="zstd", clevel=1))


def _write_mcap(path, events):
    topics = {"/events": split_evenly(encode_evt3(events), 16_384)}
    next(write_ros_bag(path.with_suffix(""), topics, "mcap").glob("*.mcap")).rename(path)


# By file name: the modules that it needs, and a function that writes `events`, whose times are microseconds.
WRITERS = {
    "events.npy": ([], np.save),
    "events.npz": (
        [],
        lambda path, events: np.savez_compressed(path, **{name: events[name] for name in "xytp"}),
    ),
    "events.csv": ([], lambda path, events: path.write_text(format_csv(events))),
    "events.csv.gz": (
        [],
        lambda path, events: path.write_bytes(gzip.compress(format_csv(events).encode(), 6)),
    ),
    "evt2.raw": (["eventcv"], lambda path, events: path.write_bytes(EVT2_HEADER + encode_evt2(events))),
    "evt3.raw": (["eventcv"], lambda path, events: path.write_bytes(EVT3_HEADER + encode_evt3(events))),
    "events.dat": ([], lambda path, events: path.write_bytes(DAT_HEADER + encode_dat(events))),
    "events.aedat": ([], lambda path, events: path.write_bytes(AEDAT2_HEADER + encode_aedat2(events))),
    "events.aedat4": (["cramjam"], _write_aedat4),
    "nmnist.bin": ([], lambda path, events: path.write_bytes(encode_nmnist(events))),
    "dsec.h5": (["h5py", "hdf5plugin"], _write_blosc_dsec),
    "events.parquet": (["pyarrow"], write_parquet),
    "dvs.bag": (
        ["rosbags"],
        lambda path, events: write_ros_bag(path, {"/events": split_evenly(events, 5000)}),
    ),
    "evt3.mcap": (["rosbags", "eventcv"], _write_mcap),
    "hits.tpx3": ([], _write_tpx3),
    "hits.t3pa": ([], _write_t3pa),
}
