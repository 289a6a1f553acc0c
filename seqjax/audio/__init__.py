"""Speech: reading recordings, log-mel features, and their augmentation."""

from seqjax.audio.augmentation import low_pass, spec_augment, warp
from seqjax.audio.features import FRAMES_PER_SECOND, MEL_BANDS, log_mel, stream_log_mel
from seqjax.audio.files import MAX_SECONDS, RECORDING, read_log_mel

__all__ = [
    "FRAMES_PER_SECOND",
    "MAX_SECONDS",
    "MEL_BANDS",
    "RECORDING",
    "log_mel",
    "low_pass",
    "read_log_mel",
    "spec_augment",
    "stream_log_mel",
    "warp",
]
