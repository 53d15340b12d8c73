"""The ways to bring data back to a position."""

from pillion.data.feeds.base import Feed
from pillion.data.feeds.indexed import IndexedFeed
from pillion.data.feeds.prepared import PreparedFeed
from pillion.data.feeds.replay import ReplayFeed
from pillion.data.feeds.seek import SeekFeed
from pillion.data.feeds.trainer import TrainerFeed
from pillion.data.feeds.wrapped import WrappedFeed

FEEDS: list[type[Feed]] = [SeekFeed, TrainerFeed, IndexedFeed, PreparedFeed, WrappedFeed, ReplayFeed]
"""The first that takes the data serves it. The last takes any."""
