"""FFmpeg's demuxers and decoders, as video files and network streams both use them."""

from __future__ import annotations

import threading
from fractions import Fraction
from functools import partial

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

from edgedet.errors import EdgedetError
from edgedet.media.addresses import escape_login, is_url
from edgedet.media.frames import DEFAULT_FPS, Picture
from edgedet.media.images import MAX_PIXELS, check_size, orient, to_8_bits, upright_size
from edgedet.media.v4l2 import current_mode
from edgedet.onnx_setup import default_threads
from edgedet.yuv import YuvImage

STALL_S = 5  # A stream that gives no frame for this long is lost.
PATIENCE_S = 30  # The same, for one that is being opened, or whose frames are seconds apart.

_MAX_FPS = 1000  # A higher "rate" is the tick of a clock.
# H.264 frames within both limits take one core about as long as the smallest model takes another.
_LIGHT_PIXELS, _LIGHT_BITS = 1920 * 1088, 300_000
_RTSP_OPTIONS = {
    "rtsp_flags": "prefer_tcp",  # Lost UDP packets smear frames.
    "allowed_media_types": "video",
    "probesize": "32",  # Opens on the first frame: the server has already described the stream.
}
_TEXT_FORMATS = ("tty", "bin", "xbin", "adf", "idf")  # FFmpeg would render these as video.
# EXIF orientations by the signs of a display matrix's a, b, c and d (ISO/IEC 14496-12).
_ORIENTATIONS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}


def open_container(
    address: str,
    name: str,
    *,
    live: bool = False,
    timeout_s: float = PATIENCE_S,
    header_only: bool = False,
) -> InputContainer:
    """Open a video file, a URL or a V4L2 camera.

    Args:
        name: What messages call it.
        live: Whether to open it with few frames. A path is then a camera's.
        timeout_s: How long to wait for each packet of a URL.
        header_only: Whether only its length is wanted. An MP4 then opens with no frame decoded.
    """
    remote = is_url(address)
    camera = live and not remote
    options = {"fpsprobesize": "0"} if live else {}  # Or opening waits for dozens of frames.
    if remote:
        target = escape_login(address)
        options |= _RTSP_OPTIONS if address.startswith("rtsp") else {}
    elif camera:
        target = address
        options |= current_mode(address)
    else:  # Without "file:", a name such as 12:30.mp4 would be taken for a protocol.
        target = "pipe:0" if address == "-" else f"file:{address}"
        if header_only and address.lower().endswith((".mp4", ".m4v", ".mov")):
            options["codec_whitelist"] = "none"
    try:
        return av.open(
            target,
            format="v4l2" if camera else None,
            # Not `options`, with which PyAV up to 17 crashes on FLV, RTMP and MPEG files.
            container_options=options,
            timeout=(PATIENCE_S, timeout_s) if remote else None,
            metadata_errors="replace",
        )
    except av.FFmpegError as error:
        reason, unknown = describe(error), isinstance(error, av.error.ProtocolNotFoundError)
    # Raised out here, so that FFmpeg's error, which holds the password, is not its context.
    if unknown:
        step = "Check the scheme. For one that PyAV lacks, such as srt, give a GStreamer pipeline."
    elif remote:
        step = "Check the address and the login, and that the server is running."
    elif camera:
        step = "Check that it is plugged in and free, and that you are in the group `video`."
    else:
        step = "It is not a video, or it was cut before its index was written. Copy it again."
    raise EdgedetError(f"Cannot open {name}: {reason}.\n{step}")


def describe(error: av.FFmpegError) -> str:
    """Return the reason alone, without the address."""
    return "no answer in time" if isinstance(error, av.error.ExitError) else str(error.strerror)


def is_recording(container: InputContainer) -> bool:
    """Whether a web address is a file, which has a length, rather than a camera."""
    sized = container.format.name != "hls" and (container.size or 0) > 0
    return sized or container.duration is not None


def true_width(width: int, height: int, pixel_aspect: Fraction | None) -> int:
    """Return the width at which a frame of pixels of that shape is shown, as players show it."""
    width = max(round(width * (pixel_aspect or 1)), 1)
    check_size(height, width, "The frame, with square pixels,")
    return width


class VideoDecoder:
    """Turns the packets of a container's video stream into upright pictures with square pixels."""

    def __init__(self, container: InputContainer, name: str, *, live: bool = False) -> None:
        cover = av.stream.Disposition.attached_pic
        streams = [s for s in container.streams.video if not s.disposition & cover]
        if not streams or container.format.name in _TEXT_FORMATS:
            raise EdgedetError(f"{name} holds no video. Give a video, an image or a folder.")
        best = container.streams.best("video")
        self.stream = next((stream for stream in streams if stream is best), streams[0])
        self.tracks = len(streams)
        self._codec = self.stream.codec_context
        if self._codec is None:
            raise EdgedetError(f"The codec of {name} is not supported. Convert it to H.264.")
        check_size(self._codec.height, self._codec.width, name)
        self._codec.options = {"max_pixels": str(MAX_PIXELS)}
        self._codec.thread_type = "SLICE" if live else "AUTO"  # Frame threads each hold one back.
        rate = self.stream.guessed_rate
        self.interval = float(1 / rate) if rate and rate <= _MAX_FPS else 1 / DEFAULT_FPS
        self.count = 0  # Pictures so far.
        self.damaged = False
        self._interlaced = False
        self.orientation = 0  # As in EXIF. Known after the first frame.
        self._has_pts = container.format.name != "avi"  # FFmpeg's guesses there are out of order.
        # The container's word overrides the codec's, which may change in mid-stream.
        stated = self.stream.sample_aspect_ratio
        self._pixel_aspect = stated if stated != self._codec.sample_aspect_ratio else None
        self._reformatter = VideoReformatter()
        self._reformatting = threading.Lock()  # Pictures are rendered on whichever thread asks.

    def leave_core_to_model(self) -> None:
        """On two cores, decode light video on one thread. Call it before the first packet.

        More threads would cost up to a quarter more CPU time, while the model needs the other core.
        """
        codec = self._codec
        is_small = codec.name == "h264" and codec.width * codec.height <= _LIGHT_PIXELS
        bits = (codec.bit_rate or 0) * self.interval
        if is_small and 0 < bits <= _LIGHT_BITS and default_threads() == 2:
            codec.thread_count = 1

    def decode(self, packet: av.Packet | None) -> list[Picture]:
        """Return the pictures that `packet` completes. None, at the end, gives the last ones."""
        try:
            frames = self._codec.decode(packet)
        except av.FFmpegError:
            self.damaged = True
            return []
        return [self._picture(frame) for frame in frames]

    @property
    def can_skip(self) -> bool:
        """Whether `decode_if_needed` may be used from here on.

        Not with interlaced H.264, where a packet may hold half a picture.
        """
        is_h26x = self._codec.name in ("h264", "hevc") and not self._interlaced
        return self._has_pts and self.count > 0 and (is_h26x or self._codec.codec.intra_only)

    def decode_if_needed(self, packet: av.Packet) -> list[Picture]:
        """As `decode`, but leave the packet's own picture out unless others are built on it."""
        if self._codec.codec.intra_only:
            return []
        if self._codec.name == "hevc":  # FFmpeg would skip what higher temporal layers refer to.
            return self.decode(packet)
        self._codec.skip_frame = "NONREF"
        try:
            return self.decode(packet)
        finally:
            self._codec.skip_frame = "DEFAULT"

    def decode_alone(self, keyframe: av.Packet) -> list[Picture]:
        """Decode a keyframe without the packets around it."""
        pictures = self.decode(keyframe) + self.decode(None)
        self._codec.flush_buffers()
        return pictures

    def seconds(self, ticks: int) -> float:
        """Convert a timestamp or duration of the stream to seconds."""
        base = self.stream.time_base
        return ticks * base.numerator / base.denominator if base else 0.0

    def _picture(self, frame: av.VideoFrame) -> Picture:
        self.count += 1
        self.damaged |= frame.is_corrupt
        self._interlaced |= frame.interlaced_frame
        if not self.orientation:  # Once only: reading side data puts a frame in a reference cycle.
            self.orientation = _orientation(frame)
        ticks = frame.pts if self._has_pts else frame.dts
        aspect = self._pixel_aspect or self._codec.sample_aspect_ratio
        square_width = true_width(frame.width, frame.height, aspect)
        height, width = upright_size(frame.height, square_width, self.orientation)
        return Picture(
            time=None if ticks is None else self.seconds(ticks),
            duration=self.seconds(frame.duration or 0) or self.interval,
            height=height,
            width=width,
            render=partial(self._render, frame, square_width),
            decoded=frame,
            orientation=self.orientation,
        )

    def _render(self, frame: av.VideoFrame, width: int) -> np.ndarray:
        if frame.format.name.startswith("gray16"):  # As from a thermal camera.
            frame = av.VideoFrame.from_ndarray(to_8_bits(frame.to_ndarray()), format="gray")
        if frame.format.name == "nv12" and (yuv := YuvImage.of(frame)):
            frame = yuv.copy().frame  # For the same bytes as `YuvImage.to_bgr`.
        # The conversion follows the frame's own matrix and range.
        with self._reformatting:
            image = self._reformatter.reformat(frame, width=width, format="bgr24").to_ndarray()
        if frame.format.name == "bgr24":  # Not converted, so these are still the decoder's pixels.
            image = image.copy()
        return np.ascontiguousarray(orient(image, self.orientation))


def _orientation(frame: av.VideoFrame) -> int:
    """Return the EXIF orientation that the frame's display matrix stands for."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if not side_data:
        return 1
    matrix = np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)
    return _ORIENTATIONS.get(tuple(np.sign(matrix[:2, :2]).flat), 1)
