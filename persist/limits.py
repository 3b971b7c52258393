"""The documented limits."""

MIB = 1 << 20

MAX_MATRICES = 1 << 20
MAX_BUFFER_BYTES = 1 << 31  # the kernel counts the elements of both buffers in 31 bits
BUFFER_SHIFT = 18
BUFFER_SLOTS = 1 << BUFFER_SHIFT  # rows of an output buffer; far below 2^31, so that 32-bit tags never alias
MAX_POSITION = 1 << 62

MAX_PAYLOAD_BYTES = MIB  # of one message to the service
MAX_HEADER_BYTES = 64 * 1024  # of one message to the service
MAX_MESSAGE_BYTES = MAX_PAYLOAD_BYTES + MAX_HEADER_BYTES + 16

MAX_PRODUCERS = 256  # connected, or within their grace period
MAX_CONSUMERS = 64  # viewers included
MAX_STREAMS = 16_384  # streams that are open or still have particles in the store
MAX_BANKS = 16  # the active one, the first one, and those that stored particles still need
MATRIX_BYTES = {"float64": 9 * 8, "float32": 9 * 4}  # the dtypes in which a bank is transmitted
MAX_SELECTION = MAX_PAYLOAD_BYTES // 4  # matrix indices in a consumer's list; a range may be longer
MAX_OPEN_WINDOWS = 2 * MAX_PRODUCERS  # that a consumer with a histogram tracks; they fit a handshake's header
MAX_WINDOW_BYTES = 1 << 30  # of one closed window that a service sends
MIN_STORE_BYTES = 64 * 1024
